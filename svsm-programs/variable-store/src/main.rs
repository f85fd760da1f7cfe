//! The variable store as a program of the SVSM.

#![no_std]
#![no_main]

use program_runtime::Mailbox;
use spin::Mutex;
use variable_store::Service;

static SERVICE: Mutex<Service> = Mutex::new(Service::new());

fn serve(mailbox: &mut Mailbox) {
    if SERVICE.lock().serve(mailbox).is_err() {
        program_runtime::fail()
    }
}

program_runtime::program!(serve, heap = variable_store::HEAP);
