//! The host's nested SNP, as the SVSM reaches it.

use super::platform::Cpu;
use crate::rules::{Rule, uphold};
use crate::{Answer, Operation, address, frame};
use snp_abi::Gpa;
use snp_abi::firmware::{Command, FinishFlags, LaunchFinish, Status};
use snp_abi::nested_snp::Call;
use svsm_ext::{NestedSnp, Unavailable};
use zerocopy::{FromBytes, IntoBytes};

impl NestedSnp for Cpu<'_> {
    fn update_rmp(&self, calls: &mut [Call]) -> Result<usize, Unavailable> {
        let answer =
            self.ask(Operation::AskHost, calls.first().map_or(frame(0), |call| call.address.frame()));
        let mut hardware = self.vm.hardware();
        let tried = answer.does(calls.len());
        let succeeds =
            |call: &mut Call| hardware.outside.call(call).map_err(|status| call.status = status.0).is_ok();
        let done = calls[..tried].iter_mut().map(succeeds).take_while(|succeeded| *succeeded).count();
        hardware.transcribe(calls.as_bytes());
        drop(hardware);
        self.tell(answer.says().map(|()| if answer == Answer::Obey { done } else { calls.len() }))
    }

    fn exchange_pages(&self) -> [Gpa; 2] {
        [2, 3].map(|page| address(self.vm.svsm_page() + page))
    }

    fn command(&self, command: Command, buffer: &[u8], out: [&mut [u8]; 2]) -> Result<Status, Unavailable> {
        let answer = self.ask(Operation::AskHost, frame(0));
        self.reaches_amd_sp()?;
        if command == Command::LAUNCH_FINISH {
            let LaunchFinish { flags, id_block, id_auth, .. } =
                LaunchFinish::read_from_bytes(buffer).unwrap();
            let copies =
                if flags.contains(FinishFlags::ID_BLOCK) { self.exchange_pages() } else { [Gpa(0); 2] };
            uphold!(Rule::CopiedOnce, [id_block, id_auth] == copies, "the AMD-SP is sent to L1's addresses");
        }
        let [first, second] = out;
        let mut hardware = self.vm.hardware();
        let outcome =
            if answer.acts() { hardware.outside.command(command, buffer, [first, second]) } else { Ok(()) };
        if answer == Answer::Botch {
            first.iter_mut().chain(&mut *second).skip(8).for_each(|byte| *byte = !*byte);
        }
        hardware.transcribe((first, second));
        drop(hardware);
        self.tell(match answer {
            Answer::Obey => Ok(outcome.err().unwrap_or(Status::SUCCESS)),
            Answer::Refuse => Err(Unavailable),
            Answer::Deny => Ok(Status::HWERROR_PLATFORM),
            Answer::Pretend | Answer::Botch => Ok(Status::SUCCESS),
        })
    }
}
