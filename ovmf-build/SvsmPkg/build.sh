# shellcheck shell=bash
# The platform that measures what it boots. docs/internals/ovmf.md says why.
dsc=OvmfPkg/OvmfPkgX64.dsc fdf=OvmfPkg/OvmfPkgX64.fdf

# Takes a module out of the list of what is built, with its block of options.
unlist() {
    edit $dsc "\\#^ *[A-Za-z0-9/]*/$1\\.inf#{ /\\{/{ :more; N; /\\}/!b more }; d }"
}

remove() {
    for module; do
        unlist "$module"
        edit $fdf "\\#^ *INF .*/$module\\.inf#d"
    done
}

# Variables in flash or in memory.
remove FvbServicesRuntimeDxe Fvb FaultTolerantWriteDxe VariableRuntimeDxe VirtHstiDxe
# Resuming from S3.
remove S3Resume2Pei S3SaveStateDxe BootScriptExecutorDxe
# The setup pages, in which whoever has the console could change variables.
remove UiApp SetupBrowserDxe DisplayEngineDxe DriverHealthManagerDxe PlatformDxe/Platform
# Every console but the serial port.
remove LogoDxe BootGraphicsResourceTableDxe GraphicsConsoleDxe QemuVideoDxe QemuRamfbDxe VirtioGpu
remove Ps2KeyboardDxe VirtioKeyboard VirtioSerial
# Every way to boot but a given kernel and FAT on a disk.
remove EbcDxe RamDiskDxe UdfDxe VirtioFsDxe Hash2DxeCrypto
edit $dsc '/^!include .*(Network(Components|FixedPcds|DynamicPcds)|UsbComponents)/d'
edit $fdf '/Network\.fdf|VirtioNet|Bus\/Usb|[UEX]hciDxe/d'
# The request to overwrite memory, and the host's random numbers.
edit $dsc '/^!include .*MorLock/d'
edit $fdf '/^!include .*MorLock/d'
edit OvmfPkg/Include/Dsc/OvmfRngComponents.dsc.inc /VirtioRng/d
edit OvmfPkg/Include/Fdf/OvmfRngDxe.fdf.inc /VirtioRng/d

for module in SecMain SecurityStubDxe BdsDxe; do unlist $module; done
echo '!include SvsmPkg/Svsm.dsc.inc' >>$dsc
edit $fdf 's#^!include .*OvmfTpmPei.*#INF SecurityPkg/Tcg/Tcg2Pei/Tcg2Pei.inf#'
edit $fdf '/^!include .*OvmfTpmDxe/c\
INF SvsmPkg/Variables.inf\
INF MdeModulePkg/Universal/Variable/RuntimeDxe/VariableSmmRuntimeDxe.inf\
INF SecurityPkg/Tcg/Tcg2Dxe/Tcg2Dxe.inf'
# Each boot unpacks and hashes the DXE volume's padding too.
edit $fdf 's/^0x100000\|0xE80000/0x100000|0x340000/'

# The TPM is always there, so nothing has to look for one first.
edit SecurityPkg/Tcg/Tcg2Pei/Tcg2Pei.inf 's/^  gEfiTpmDeviceSelectedGuid/  gEfiPeiMemoryDiscoveredPpiGuid/'
# The host's CMOS could claim a resume from S3, which measures nothing.
edit OvmfPkg/Sec/SecMain.c 's/CmosRead8 \(0xF\) == 0xFE/FALSE \&\& &/'
edit OvmfPkg/PlatformPei/Platform.c 's/PlatformCmosRead8 \(0xF\) == 0xFE/FALSE/'
# This copies events from the host into the log.
edit OvmfPkg/PlatformPei/Platform.c '/^ *PlatformIdInitialization \(/d'
# Only applications may come from outside. A driver would go into PCR 2, and could then fill PCR 4 as it likes. An image of
# any other kind would pass unmeasured.
measure=SecurityPkg/Library/DxeTpm2MeasureBootLib/DxeTpm2MeasureBootLib.c
edit $measure '/case EFI_IMAGE_SUBSYSTEM_EFI_.*_DRIVER:/,/break;/d'
edit $measure '/switch \(ImageType\)/,/default:/s/default:/& Status = EFI_UNSUPPORTED;/'
# A program that SysPrep#### names starts before the firmware is ready to boot. Its PCR 4 could then be made to look like
# that of a direct boot. Driver#### and PlatformRecovery#### go with it.
edit MdeModulePkg/Universal/BdsDxe/BdsEntry.c '/^ +ProcessLoadOptions \(LoadOptions, LoadOptionCount\);/d'
# The consoles are found anew at each boot, and storing them would cost several writes to the state each time.
edit MdeModulePkg/Library/UefiBootManagerLib/BmConsole.c 's/\(ConsoleType < ConInDev\) \? EFI_VARIABLE_NON_VOLATILE : 0/0/'

manager=OvmfPkg/Library/PlatformBootManagerLib/BdsPlatform.c
edit $manager 's|^#include "BdsPlatform.h"|&\n#include "../../../SvsmPkg/Boot.h"|'
edit $manager 's/Tcg2PhysicalPresenceLibProcessRequest \(NULL\);/LockTpm ();/'
edit $manager 's/TryRunningQemuKernel \(\);/BootGivenKernel ();/'
edit $manager '/^PlatformBootManagerUnableToBoot \(/,/^\{/s/^\{/{ GiveUp ();/'
# No option ROMs, no variables from a file on the disk, and no keys for the setup pages.
edit $manager '/^ *EfiBootManagerDispatchDeferredImages \(\);/d'
edit $manager '/^ *PlatformBdsRestoreNvVarsFromHardDisk \(\);/d'
edit $manager '/^ *PlatformRegisterOptionsAndKeys \(\);/d'
# The host's timeout would be stored.
edit $manager 's/GetFrontPageTimeoutFromQemu \(\)/0/'

build -a X64 -t GCC5 -b RELEASE -p $dsc -n "${jobs:?}" -D FD_SIZE_2MB -D BUILD_SHELL=FALSE -D CC_MEASUREMENT_ENABLE=FALSE
cp Build/OvmfX64/RELEASE_GCC5/FV/OVMF.fd "${output:?}"
