name: nested-svsm
description: Boots SEV-SNP firmware on an emulated AMD EPYC, and tells a crash from a failed test.

inputs:
  package:
    description: The .deb or the tarball of scripts/package, as a path or a URL. Leave it out where nsvsm is installed.
    default: ''
  sha256:
    description: The package's SHA-256. A URL needs it.
    default: ''
  command:
    description: boot, selftest, or none to only install nsvsm.
    default: 'boot'
  image:
    description: The IGVM file or plain OVMF to boot. By default it is the package's SVSM with OVMF.
    default: ''
  run:
    description: A shell script for the VM's Linux. Make it empty to boot a kernel or a disk of your own.
    default: 'true'
  timeout:
    description: The seconds after which a boot is ended.
    default: '600'
  arguments:
    description: More arguments for the command. Quotes and backslashes work, and nothing is expanded.
    default: ''
  results:
    description: The folder for the log and the result.
    default: 'nsvsm-results'

outputs:
  status:
    description: The exit status of nsvsm.
    value: ${{ steps.run.outputs.status }}
  outcome:
    description: How the VM of a boot ended, as the result file names it.
    value: ${{ steps.run.outputs.outcome }}
  result:
    description: The path of a boot's result, which is JSON.
    value: ${{ steps.run.outputs.result }}
  junit:
    description: The path of the self-test's JUnit XML.
    value: ${{ steps.run.outputs.junit }}
  log:
    description: The path of the console's log.
    value: ${{ steps.run.outputs.log }}

runs:
  using: composite
  steps:
    - id: install
      shell: bash
      run: '"$GITHUB_ACTION_PATH/packaging/action" install'
      env:
        INPUT_PACKAGE: ${{ inputs.package }}
        INPUT_SHA256: ${{ inputs.sha256 }}
    - if: steps.install.outputs.key != ''
      uses: actions/cache@0057852bfaa89a56745cba8c7296529d2fc39830 # v4.3.0
      with:
        key: ${{ steps.install.outputs.key }}
        path: |
          ${{ steps.install.outputs.cache }}/linux-*
          ${{ steps.install.outputs.cache }}/driver-*
    - id: run
      shell: bash
      run: '"$GITHUB_ACTION_PATH/packaging/action" run'
      env:
        INPUT_COMMAND: ${{ inputs.command }}
        INPUT_IMAGE: ${{ inputs.image }}
        INPUT_RUN: ${{ inputs.run }}
        INPUT_TIMEOUT: ${{ inputs.timeout }}
        INPUT_ARGUMENTS: ${{ inputs.arguments }}
        INPUT_RESULTS: ${{ inputs.results }}
