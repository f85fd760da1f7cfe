//! From images, or from known-good evidence, to the levels of a policy.

use super::{BootPins, Expected, ImageSigner, Policy};
use crate::authenticate::tpm::replay;
use crate::refusal::Findings;
use crate::{Evidence, Link, LinkKind};
use container_abi::{GUEST_MARK, Initdata};
use evidence::input::{InputError, bail};
use igvm_images::{Plan, Role};
use snp_abi::report::GuestPolicy;
use std::ffi::CStr;

type Result<T> = std::result::Result<T, InputError>;

/// What only the relying party can decide. The default allows none of it.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "clap", derive(clap::Args), command(about = None, long_about = None))]
pub struct Choices {
    /// Accepts keyed guests, whose links prove mutual endorsement on one chip and not containment.
    #[cfg_attr(feature = "clap", arg(long))]
    pub allow_keyed: bool,
    /// Accepts a last level that allows debugging, which keeps nothing from whoever launched it.
    #[cfg_attr(feature = "clap", arg(long))]
    pub allow_debug: bool,
    /// Lets a secret go to an app whose standard input L1 feeds, and which L1 can so ask anything.
    #[cfg_attr(feature = "clap", arg(long))]
    pub allow_stdin: bool,
    /// Accepts a last image that boots what its digest does not cover, such as plain OVMF.
    #[cfg_attr(feature = "clap", arg(long))]
    pub any_kernel: bool,
    /// Takes an unknown image above the last for an SVSM, and so trusts whatever it vouches for.
    #[cfg_attr(feature = "clap", arg(long))]
    pub other_svsm: bool,
    /// Accepts a vmpl guest on a platform that does not hide ciphertext.
    #[cfg_attr(feature = "clap", arg(long))]
    pub allow_visible_ciphertext: bool,
    /// Waives the TCB floors from AMD's bulletins.
    #[cfg_attr(feature = "clap", arg(long))]
    pub any_tcb: bool,
}

/// The levels of a policy for these launches, from the hardware down. Give them to [`crate::Policy::write`].
pub fn levels_of_images(plans: &[&Plan], choices: Choices) -> Result<Vec<Expected>> {
    require(
        !plans.last().is_some_and(|plan| is_container_guest(plan)),
        "the last image is the container guest, which runs anybody's app: give the built app's folder in its place",
    )?;
    levels_of_plans(plans, choices)
}

/// The same for an app. The last of `plans` is the container guest that it was built for.
pub fn levels_of_app(plans: &[&Plan], initdata: &Initdata, choices: Choices) -> Result<Vec<Expected>> {
    let [_, .., guest] = plans else {
        bail!("an app runs in a nested guest: give the SVSM's image before it")
    };
    if !is_container_guest(guest) {
        bail!("the app's guest is not the container guest, whose kernel has the argument {GUEST_MARK}");
    }
    require(
        !guest.board().is_some_and(|board| board.answers),
        "the app's guest attests any nonce that L1 gives it, so L1 could forge its receipts",
    )?;
    let mut levels = levels_of_plans(plans, choices)?;
    let leaf = &mut levels[plans.len() - 1];
    leaf.container = true;
    leaf.host_data = Some(initdata.host_data());
    Ok(levels)
}

/// The text of a policy for this app alone, in a guest of the kind that `guest` is. It has no challenge.
pub fn container_policy(svsm: &Plan, guest: &Plan, initdata: &Initdata) -> Result<String> {
    let choices = Choices { allow_keyed: guest.role() == Role::KeyedLinux, ..Choices::default() };
    Ok(Policy::write(&levels_of_app(&[svsm, guest], initdata, choices)?, None))
}

/// By the image's own word, which guards against a mistake. The kernel's command line has a page to itself.
fn is_container_guest(plan: &Plan) -> bool {
    let is_marked = |page: &[u8]| {
        let line = CStr::from_bytes_until_nul(page).ok().and_then(|line| line.to_str().ok());
        line.is_some_and(|line| line.split(' ').any(|argument| argument == GUEST_MARK))
    };
    plan.board().is_some() && plan.pages.iter().any(|page| is_marked(page.contents()))
}

fn levels_of_plans(plans: &[&Plan], choices: Choices) -> Result<Vec<Expected>> {
    let level = |(index, plan): (usize, &&Plan)| {
        let is_last = index + 1 == plans.len();
        let level = level_of_image(plan, index == 0, is_last, choices);
        level.or_else(|error| bail!("image {} of {}: {error}", index + 1, plans.len()))
    };
    with_choices(plans.iter().enumerate().map(level).collect::<Result<_>>()?, choices)
}

/// The levels of a policy that accepts what `evidence` is of.
pub fn levels_of_evidence(evidence: &Evidence, choices: Choices) -> Result<Vec<Expected>> {
    for (index, link) in evidence.links().iter().enumerate() {
        let report = link.report();
        require(
            report.vmpl <= 3,
            &format!("the host asked for the report of link {index}, so it is no model"),
        )?;
        check_debugging(report.policy, link.is_svsm(), choices)
            .or_else(|error| bail!("link {index}: {error}"))?;
    }
    require(
        choices.any_kernel || evidence.tpm().is_some() || !evidence.links().last().is_some_and(Link::is_svsm),
        "it ends in an SVSM, whose digest need not say what runs under it. --any-kernel accepts that",
    )?;
    let mut levels = Expected::like(evidence);
    if let Some((tpm, index)) = evidence.tpm().zip(evidence.last_svsm()) {
        levels[index].boot = replay(tpm, &mut Findings::default()).as_ref().and_then(BootPins::like);
        require(levels[index].boot.is_some(), "its event log does not lead to its PCRs, or has no kernel")?;
    }
    with_choices(levels, choices)
}

/// Has the last SVSM among `levels`, which are those of `plans`, demand this boot of its L1.
pub fn expect_boot(levels: &mut [Expected], plans: &[&Plan], boot: BootPins) -> Result<()> {
    let ends_in_svsm = plans.last().is_some_and(|plan| matches!(plan.role(), Role::Svsm { .. }));
    match levels.iter_mut().nth_back(usize::from(!ends_in_svsm)) {
        Some(level) => level.boot = Some(boot),
        None => bail!("the image is not the SVSM, so it has no TPM to measure a kernel"),
    }
    Ok(())
}

fn require(holds: bool, otherwise: &str) -> Result<()> {
    holds.then_some(()).ok_or_else(|| InputError::new(otherwise))
}

fn level_of_image(plan: &Plan, is_first: bool, is_last: bool, choices: Choices) -> Result<Expected> {
    let role = plan.role();
    require(is_last || !role.is_nested(), "it is a guest, and only an SVSM has a level below it")?;
    require(!is_first || !role.is_vmpl_guest(), "it is a vmpl guest: give the SVSM's image before it")?;
    require(
        is_last || role != Role::Firmware || choices.other_svsm,
        "it is not this project's SVSM, and firmware that boots any kernel could vouch for any guest. If it is \
         another SVSM with these services, --other-svsm accepts that",
    )?;
    require(
        choices.allow_debug
            || !matches!(role, Role::VmplLinux | Role::KeyedLinux)
            || plan.board().is_some_and(|board| board.guarded),
        "it is a Linux image from version 0.1.0 or an unknown one, which L1 may read and steer under any policy: \
         build it again. --allow-debug accepts it",
    )?;
    let is_svsm = !is_last || matches!(role, Role::Svsm { .. });
    check_debugging(plan.policy, is_svsm, choices)?;
    if let Some(reason) = unmeasured(role, is_first).filter(|_| is_last && !choices.any_kernel) {
        bail!("{reason}, so its digest does not say what runs. --any-kernel accepts that");
    }
    let kind = match (is_first, is_svsm) {
        (true, true) => LinkKind::Anchor,
        (true, false) => LinkKind::Report,
        _ if role.is_vmpl_guest() => LinkKind::VmplGuest,
        _ => LinkKind::KeyedGuest,
    };
    let mut level = Expected::new(kind, plan.measure());
    level.signer = signer(plan, &level)?;
    level.guest_policy = Some(plan.policy.0);
    Ok(level)
}

/// How the launcher can choose what a last level runs.
fn unmeasured(role: Role, is_first: bool) -> Option<&'static str> {
    match role {
        Role::Firmware => Some("it is firmware that may boot any kernel"),
        Role::Svsm { kernel_hashes: false, .. } => {
            Some("it is the SVSM with no kernel hashes and no guest below it")
        }
        Role::Svsm { .. } if !is_first => Some("its kernel runs ACPI code that L1 supplies"),
        Role::Svsm { .. } | Role::CooperatingGuest | Role::VmplLinux | Role::KeyedLinux => None,
    }
}

fn check_debugging(policy: GuestPolicy, is_svsm: bool, choices: Choices) -> Result<()> {
    if policy.contains(GuestPolicy::DEBUG) {
        require(
            !is_svsm,
            "it is an SVSM that allows debugging, which exposes its key: no policy accepts it",
        )?;
        require(
            choices.allow_debug,
            "it allows debugging, so whoever launches it can read and steer it. --allow-debug accepts that",
        )?;
    }
    Ok(())
}

fn signer(plan: &Plan, level: &Expected) -> Result<Option<ImageSigner>> {
    let Some(identity) = plan.identity() else { return Ok(None) };
    identity.verify().or_else(|error| bail!("its ID block would not launch: {error}"))?;
    require(identity.block.measurement == level.measurement, "its ID block is for another launch digest")?;
    Ok(Some(ImageSigner {
        id_key: identity.id_key_digest(),
        author_key: identity.author_key_digest(),
        family_id: identity.block.family_id,
        image_id: identity.block.image_id,
        guest_svn: identity.block.guest_svn,
    }))
}

fn with_choices(mut levels: Vec<Expected>, choices: Choices) -> Result<Vec<Expected>> {
    if let Some(index) = levels.iter().position(Expected::is_keyed).filter(|_| !choices.allow_keyed) {
        bail!(
            "level {} is a keyed guest. Its link proves mutual endorsement on one chip, not that it runs \
             inside the SVSM's VM. --allow-keyed accepts that",
            index + 1
        );
    }
    if let Some(first) = levels.first_mut() {
        first.any_tcb = choices.any_tcb;
    }
    if let Some(last) = levels.last_mut() {
        last.allow_debug = choices.allow_debug;
        last.allow_stdin = choices.allow_stdin;
        last.allow_visible_ciphertext = choices.allow_visible_ciphertext;
    }
    Ok(levels)
}
