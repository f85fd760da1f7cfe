//! A self-test's results as JUnit XML.

use super::results::{Claim, Results, Suite, Test};
use quick_xml::Writer;
use quick_xml::events::{BytesDecl, BytesText, Event};
use selftest::Verdict;
use std::io;

type Xml = Writer<Vec<u8>>;

pub fn file(results: &Results) -> io::Result<Vec<u8>> {
    // A CI service shows names and not properties, so the name says what ran.
    let name = match (results.suite, results.emulated) {
        (Suite::Scenarios, _) => "selftest (emulated)",
        (Suite::Hardware, Some(true)) => "selftest --hardware (emulated)",
        (Suite::Hardware, Some(false)) => "selftest --hardware",
        (Suite::Hardware, None) => "selftest --hardware (unproven)",
    };
    let counts = results.counts();
    // A service looks only at the cases, so a run that fails after all have passed needs one.
    let late = results.error.as_ref().filter(|_| counts.failed + counts.errors == 0).map(|error| Test {
        subject: Claim { id: "run".into(), claim: "The run ends well" },
        verdict: Verdict::Error(error.clone()),
        seconds: 0.0,
    });
    let added = late.iter().len();
    let seconds: f64 = results.tests.iter().map(|test| test.seconds).sum();
    let summary = [
        ("name", name),
        ("tests", &(results.tests.len() + added).to_string()),
        ("failures", &counts.failed.to_string()),
        ("errors", &(counts.errors + added).to_string()),
        ("time", &format!("{seconds:.3}")),
    ];
    let suite = |xml: &mut Xml| {
        results.tests.iter().chain(&late).try_for_each(|test| case(xml, name, test))?;
        results.error.iter().try_for_each(|error| {
            xml.create_element("system-err").write_text_content(BytesText::new(&legal(error))).map(drop)
        })
    };
    let mut xml = Writer::new_with_indent(Vec::new(), ' ', 2);
    xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
    xml.create_element("testsuites").with_attributes(summary).write_inner_content(|xml| {
        xml.create_element("testsuite").with_attributes(summary).write_inner_content(suite).map(drop)
    })?;
    xml.get_mut().push(b'\n');
    Ok(xml.into_inner())
}

fn case(xml: &mut Xml, suite: &str, Test { subject, verdict, seconds }: &Test) -> io::Result<()> {
    let time = format!("{seconds:.3}");
    let case = xml.create_element("testcase").with_attributes([
        ("name", &*subject.id),
        ("classname", suite),
        ("time", &time),
    ]);
    let (kind, message) = match verdict {
        Verdict::Passed => return case.write_empty().map(drop),
        Verdict::Failed(message) => ("failure", legal(message)),
        Verdict::Error(message) => ("error", legal(message)),
    };
    case.write_inner_content(|xml| {
        let problem = xml.create_element(kind).with_attribute(("message", &*message.replace('\n', " ")));
        problem.write_text_content(BytesText::new(&format!("{}\n{message}", subject.claim))).map(drop)
    })?;
    Ok(())
}

/// Spells out the characters that XML cannot hold even as references, and the other controls.
fn legal(text: &str) -> String {
    let mut legal = String::new();
    for character in text.chars() {
        if character.is_control() && character != '\n' || matches!(character, '\u{fffe}' | '\u{ffff}') {
            legal.extend(character.escape_default());
        } else {
            legal.push(character);
        }
    }
    legal
}
