//! Prints how many times a second one thread parses and verifies a report: `verify_rate REPORT CERTIFICATE [POLICY]`.
//!
//! With a policy it parses that and the certificate anew for each report, as the Python package does.

use nsvsm_attest::{Evidence, InputError, Policy, Verifier};
use std::error::Error;
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs};

const DURATION: Duration = Duration::from_secs(2);

fn main() -> Result<(), Box<dyn Error>> {
    let files = env::args_os().skip(1).map(fs::read).collect::<Result<Vec<_>, _>>()?;
    let rate = match &files[..] {
        [report, certificate] => {
            let verifier = verifier(certificate)?;
            let policy = Policy::default().any_measurement().any_challenge().any_tcb();
            rate(report, |evidence| Ok(verifier.verify(evidence, &policy).map(drop)?))
        }
        [report, certificate, policy] => rate(report, |evidence| {
            Ok(verifier(certificate)?.verify(evidence, &Policy::parse(policy)?).map(drop)?)
        }),
        _ => Err("usage: verify_rate REPORT CERTIFICATE [POLICY]".into()),
    };
    println!("{:.0}", rate?);
    Ok(())
}

fn verifier(certificate: &[u8]) -> Result<Verifier, InputError> {
    Verifier::new(SystemTime::now()).certificates(certificate)
}

fn rate(
    report: &[u8],
    verify: impl Fn(&Evidence) -> Result<(), Box<dyn Error>>,
) -> Result<f64, Box<dyn Error>> {
    let start = Instant::now();
    let mut count = 0.0;
    while start.elapsed() < DURATION {
        verify(&Evidence::parse(report)?)?;
        count += 1.0;
    }
    Ok(count / start.elapsed().as_secs_f64())
}
