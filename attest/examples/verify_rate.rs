//! Prints how many times a second one thread parses and verifies a report: `verify_rate REPORT CERTIFICATE`.

use nsvsm_attest::{Evidence, Policy, Verifier};
use std::error::Error;
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs};

const DURATION: Duration = Duration::from_secs(2);

fn main() -> Result<(), Box<dyn Error>> {
    let files = env::args_os().skip(1).map(fs::read).collect::<Result<Vec<_>, _>>()?;
    let [report, certificate] = &files[..] else {
        return Err("usage: verify_rate REPORT CERTIFICATE".into());
    };
    let verifier = Verifier::new(SystemTime::now()).certificates(certificate)?;
    let policy = Policy::default().any_measurement().any_challenge().any_tcb();
    let start = Instant::now();
    let mut count = 0.0;
    while start.elapsed() < DURATION {
        verifier.verify(&Evidence::parse(report)?, &policy)?;
        count += 1.0;
    }
    println!("{:.0}", count / start.elapsed().as_secs_f64());
    Ok(())
}
