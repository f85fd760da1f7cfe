//! Runs a program as the SVSM does, but in a child process, which a fault ends.

use elf::ElfBytes;
use elf::abi::{PF_W, PF_X, PT_LOAD};
use elf::endian::LittleEndian;
use elf::segment::ProgramHeader;
use libc::{MAP_ANONYMOUS, MAP_FIXED_NOREPLACE, MAP_PRIVATE, MAP_SHARED, PROT_EXEC, PROT_READ, PROT_WRITE};
use snp_abi::PAGE_SIZE;
use snp_abi::program::Mailbox;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::ptr;

/// Half of what the SVSM gives, so that the tests show room to spare.
const STACK: usize = 64 << 10;

pub struct Process {
    id: libc::pid_t,
    bell: UnixStream,
    mailbox: *mut Mailbox,
}

fn map(address: u64, size: usize, flags: i32) -> *mut u8 {
    // SAFETY: no caller's flags replace a mapping.
    let start =
        unsafe { libc::mmap(address as _, size, PROT_READ | PROT_WRITE, MAP_ANONYMOUS | flags, -1, 0) };
    assert_ne!(start, libc::MAP_FAILED);
    start.cast()
}

impl Process {
    pub fn new(file: &[u8]) -> Self {
        let elf = ElfBytes::<LittleEndian>::minimal_parse(file).unwrap();
        let loaded = elf.segments().unwrap().iter().filter(|segment| segment.p_type == PT_LOAD);
        let segments = Vec::from_iter(loaded.map(|segment| (segment, elf.segment_data(&segment).unwrap())));
        let mailbox = map(0, size_of::<Mailbox>(), MAP_SHARED).cast();
        let (bell, other_end) = UnixStream::pair().unwrap();
        // SAFETY: the child takes no lock that another thread could have held.
        match unsafe { libc::fork() } {
            // SAFETY: this is the child.
            0 => unsafe { run(&segments, elf.ehdr.e_entry, mailbox, other_end.as_raw_fd()) },
            -1 => panic!("cannot fork"),
            id => Self { id, bell, mailbox },
        }
    }

    pub fn mailbox(&mut self) -> &mut Mailbox {
        // SAFETY: any bytes are a mailbox, and the child touches it only during `enter`.
        unsafe { &mut *self.mailbox }
    }

    /// The error is the signal that ended the program.
    pub fn enter(&mut self) -> Result<(), i32> {
        self.bell.write_all(&[0]).unwrap();
        self.bell.read_exact(&mut [0]).map_err(|_| {
            // SAFETY: zeros are a valid `siginfo_t`, which the call fills. The child stays for `drop` to collect.
            unsafe {
                let mut end: libc::siginfo_t = std::mem::zeroed();
                libc::waitid(libc::P_PID, self.id as _, &mut end, libc::WEXITED | libc::WNOWAIT);
                end.si_status()
            }
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // SAFETY: the child and the mapping are this value's own.
        unsafe {
            libc::kill(self.id, libc::SIGKILL);
            libc::waitpid(self.id, ptr::null_mut(), 0);
            libc::munmap(self.mailbox.cast(), size_of::<Mailbox>());
        }
    }
}

/// Only for a new child process.
unsafe fn run(segments: &[(ProgramHeader, &[u8])], entry: u64, mailbox: *mut Mailbox, bell: i32) -> ! {
    // SAFETY: the process does nothing else, and each write is to a mapping that was just made.
    unsafe {
        // Another test's socket, left open here, would hide the end of its child.
        libc::dup2(bell, 0);
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
        libc::prctl(libc::PR_SET_DUMPABLE, 0);
        libc::signal(libc::SIGSEGV, libc::SIG_DFL);
        for (segment, bytes) in segments {
            let size = segment.p_memsz as usize;
            let start = map(segment.p_vaddr, size, MAP_PRIVATE | MAP_FIXED_NOREPLACE);
            start.copy_from(bytes.as_ptr(), bytes.len());
            let right = |flag, right| if segment.p_flags & flag == 0 { 0 } else { right };
            libc::mprotect(start.cast(), size, PROT_READ | right(PF_W, PROT_WRITE) | right(PF_X, PROT_EXEC));
        }
        let guard = map(0, PAGE_SIZE + STACK, MAP_PRIVATE);
        libc::mprotect(guard.cast(), PAGE_SIZE, libc::PROT_NONE);
        let mut byte = 0u8;
        while libc::read(0, (&raw mut byte).cast(), 1) == 1 {
            std::arch::asm!(
                "xchg rsp, r12",
                "call {entry}",
                "mov rsp, r12",
                entry = in(reg) entry,
                inout("r12") guard.add(PAGE_SIZE + STACK) => _,
                in("rdi") mailbox,
                clobber_abi("C"),
            );
            libc::write(0, (&raw const byte).cast(), 1);
        }
        libc::_exit(0)
    }
}
