//! Finding a token, and logging in to it.

use super::uri::TokenUri;
use anyhow::{Context, Result, anyhow, bail, ensure};
use cryptoki::context::{CInitializeArgs, CInitializeFlags, Pkcs11};
use cryptoki::error::{Error, RvError};
use cryptoki::session::{Session, SessionState, UserType};
use cryptoki::slot::TokenInfo;
use cryptoki::types::RawAuthPin;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

/// What a message encodes of a label, so that it can be copied into a URI.
pub(super) const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// A token's PIN, by where it comes from.
pub enum Pin {
    /// From a file or the like, which would give the same again if the job were repeated.
    Stored(Vec<u8>),
    /// From a person.
    Typed(String),
}

pub(super) struct Token {
    /// As a URI has it.
    pub name: String,
    pub session: Session,
    info: TokenInfo,
    /// `None` until it is needed, and if the token has a keypad.
    pin: Option<RawAuthPin>,
}

/// The crate's own messages quote whole paragraphs of the standard.
pub(super) fn explain(error: Error) -> anyhow::Error {
    match error {
        Error::Pkcs11(code, function) => anyhow!("the PKCS#11 module answers C_{function:?} with {code:?}"),
        Error::LibraryLoading(cause) => anyhow!("{cause}"),
        other => anyhow!("{other}"),
    }
}

pub(super) fn list(mut names: Vec<String>) -> String {
    names.sort();
    if names.is_empty() { "none".into() } else { names.join(", ") }
}

fn load(uri: &TokenUri) -> Result<Pkcs11> {
    let module = Pkcs11::new(uri.module()).map_err(explain);
    let module =
        module.context("cannot load the PKCS#11 module, which is the URI's module-path or else p11-kit's")?;
    // Both keys may use it, and it may have threads, so it stays loaded.
    std::mem::forget(module.clone());
    match module.initialize(CInitializeArgs::new(CInitializeFlags::OS_LOCKING_OK)) {
        Ok(()) | Err(Error::Pkcs11(RvError::CryptokiAlreadyInitialized, _)) => Ok(module),
        Err(error) => Err(explain(error)),
    }
}

impl Token {
    /// The URI must match one token only, or a PIN could go to the wrong one.
    pub fn find(uri: &TokenUri) -> Result<Self> {
        let module = load(uri)?;
        let library = module.get_library_info().map_err(explain)?;
        let mut all = Vec::new();
        let mut found = Vec::new();
        for slot in module.get_slots_with_token().map_err(explain)? {
            // A reader may hold a card that is none of this module's.
            let Some(info) = module.get_token_info(slot).ok().filter(TokenInfo::token_initialized) else {
                continue;
            };
            let reader = module.get_slot_info(slot).map_err(explain)?;
            let [label, serial] =
                [info.label(), info.serial_number()].map(|it| utf8_percent_encode(it, ESCAPED));
            all.push(format!("token={label};serial={serial}"));
            if uri.matches([
                info.label(),
                info.serial_number(),
                info.manufacturer_id(),
                info.model(),
                &slot.id().to_string(),
                reader.slot_description(),
                reader.manufacturer_id(),
                library.manufacturer_id(),
                library.library_description(),
                &library.library_version().to_string(),
            ]) {
                found.push((all.len() - 1, format!("token={label}"), slot, info));
            }
        }
        let matching = found.iter().map(|(index, ..)| all[*index].clone()).collect();
        ensure!(found.len() < 2, "several tokens match the URI: {}", list(matching));
        let Some((_, name, slot, info)) = found.pop() else {
            bail!("no token matches the URI. The module has {}", list(all));
        };
        Ok(Self { name, session: module.open_ro_session(slot).map_err(explain)?, info, pin: None })
    }

    /// A login holds for all of a process's sessions, so a second key in one token needs none.
    pub fn log_in(&mut self, ask: impl Fn(&str) -> Result<Pin>) -> Result<()> {
        let state = self.session.get_session_info().map_err(explain)?.session_state();
        if !self.info.login_required() || state == SessionState::RoUser {
            return Ok(());
        }
        self.get_pin(ask)?;
        self.present_pin(UserType::User)
    }

    pub fn get_pin(&mut self, ask: impl Fn(&str) -> Result<Pin>) -> Result<()> {
        let name = &self.name;
        ensure!(!self.info.user_pin_locked(), "the PIN of {name} is locked");
        if self.pin.is_some() || self.info.protected_authentication_path() {
            return Ok(());
        }
        let is_last = self.info.user_pin_final_try();
        let pin = match ask(&format!("PIN of {name}{}: ", if is_last { " (the last try)" } else { "" }))? {
            Pin::Stored(_) if is_last => bail!("one more wrong PIN locks {name}, so type it at a terminal"),
            Pin::Stored(bytes) => bytes,
            Pin::Typed(text) => text.into_bytes(),
        };
        ensure!(!pin.is_empty(), "the PIN for {name} is empty, and was not tried");
        self.pin = Some(RawAuthPin::new(Box::new(pin)));
        Ok(())
    }

    pub fn present_pin(&self, user: UserType) -> Result<()> {
        let answer = match &self.pin {
            Some(pin) => self.session.login_with_raw(user, pin),
            None => self.session.login(user, None),
        };
        answer.map_err(|error| match error {
            Error::Pkcs11(RvError::PinIncorrect | RvError::PinInvalid | RvError::PinLenRange, _) => {
                anyhow!(
                    "the PIN is wrong for {}. It was tried once; more tries may lock the token",
                    self.name
                )
            }
            other => explain(other),
        })
    }
}
