//! Full stores and malformed requests.

use crate::client::*;
use uefi::Status;

#[test]
fn the_free_space_is_what_can_be_written() {
    for (attributes, runtime) in [(BS, false), (LASTING, false), (LASTING, true)] {
        let mut vm = Vm::new();
        if runtime {
            vm.exit_boot_services();
        }
        let total = if runtime { 240 << 10 } else { 256 << 10 };
        assert_eq!(vm.space(attributes), [total, total, 65460]);
        for name in ["A", "B", "C", "D"] {
            let largest = vec![1; vm.space(attributes)[2] - 4];
            vm.put((SHIM, name), attributes, &largest);
            let refusal = if name == "D" { Status::OUT_OF_RESOURCES } else { Status::INVALID_PARAMETER };
            assert_eq!(vm.set((SHIM, name), attributes | APPEND, &[1]), refusal);
            assert_eq!(vm.get((SHIM, name)).unwrap(), largest);
        }
        assert_eq!(vm.space(attributes), [total, 0, 0]);
        assert_eq!(vm.set((SHIM, "E"), attributes, &[1]), Status::OUT_OF_RESOURCES);
        assert_eq!(vm.reboot().space(LASTING)[1], (256 << 10) - if attributes == BS { 0 } else { total });
        vm.put((SHIM, "A"), attributes, &[2; 65456]);
        vm.put((SHIM, "A"), 0, &[]);
        assert_eq!(vm.space(attributes)[1], 65460 + 256);
    }
}

#[test]
fn the_longest_names_fill_a_state_that_opens() {
    let mut vm = Vm::new();
    let name = |index: usize| format!("{index:語>255}");
    let count = (0..).take_while(|index| vm.set((SHIM, &name(*index)), LASTING, &[1]).is_success()).count();
    assert_eq!(count, (256 << 10) / (256 + 512 + 1));
    assert!(vm.reboot().names().ends_with(&Vec::from_iter((0..count).map(name))));
    assert_eq!(Vm::new().set((SHIM, &"x".repeat(256)), LASTING, &[1]), Status::INVALID_PARAMETER);
}

#[test]
fn fuzz_variables() {
    let id = (SHIM, "A");
    let lists = update(&[list(X509, &[b"one"]), list(SHA384, &[&[1; 48], &[2; 48]])].concat());
    let samples = [
        call(1, &access(id, 0, &[0; 8])),
        call(2, &named(id, 40)),
        call(3, &access(id, LASTING, b"value")),
        call(3, &access(id, LASTING | APPEND, b"value")),
        call(3, &access(id, 0, b"")),
        call(3, &access((DATABASES, "db"), KEY | APPEND, &lists)),
        call(3, &access((GLOBAL, "KEK"), KEY, &lists)),
        call(4, &[7; 32]),
        call(8, &named((SHIM, "B"), 4)),
        call(11, &[0; 8]),
        policy_call(2, &[0]),
        policy_call(3, &policy((SHIM, "C#"), 1, id)),
    ];
    fuzzing::scripts(400, 400, |choices| {
        let below = |bound| choices.index(bound);
        let mut vm = Vm::new();
        while !choices.is_spent() {
            let mut request = samples[below(samples.len())].clone();
            for _ in 0..below(4) {
                let extreme =
                    [0, 1, below(256) as u64, 0xd800, 1 << 63, u64::MAX - below(64) as u64][below(6)];
                let width = 1 << below(4);
                let offset = below(request.len());
                let places = request[offset - offset % width.min(4)..].iter_mut().take(width);
                places.zip(extreme.to_le_bytes()).for_each(|(place, byte)| *place = byte);
            }
            if below(4) == 0 {
                request.truncate(below(request.len()));
                if let Some(size) = request.len().checked_sub(24) {
                    request[16..24].copy_from_slice(&size.to_le_bytes());
                }
            }
            vm.send(&request);
        }
        assert_eq!(vm.get((GLOBAL, "SecureBoot")).unwrap(), [0]);
        let mut next = vm.reboot();
        assert_eq!(next.state, vm.state);
        assert_eq!(next.get((DATABASES, "db")), vm.get((DATABASES, "db")));
        vm.stores as u64
    });
}
