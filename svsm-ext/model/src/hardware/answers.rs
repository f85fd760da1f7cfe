//! How the host treats the SVSM's requests. What it does and what it says need not agree.

use super::Hardware;
use snp_abi::ghcb::PageOperation;
use snp_abi::{Frame, PageSize};
use svsm_ext::Unavailable;

/// The host's way with one request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Answer {
    /// Does it, and says so.
    #[default]
    Obey,
    /// Does nothing, and says so.
    Refuse,
    /// Does nothing, and reports success.
    Pretend,
    /// Does it, and reports failure.
    Deny,
    /// Does the first half of a list or of a 2 MiB page, or garbles the reply, and reports success.
    Botch,
}

impl Answer {
    /// All but [`Self::Obey`].
    pub const DISHONEST: [Self; 4] = [Self::Refuse, Self::Pretend, Self::Deny, Self::Botch];

    /// How many of a request's parts are done.
    pub(crate) fn does(self, parts: usize) -> usize {
        match self {
            Self::Obey | Self::Deny => parts,
            Self::Refuse | Self::Pretend => 0,
            Self::Botch => parts.div_ceil(2),
        }
    }

    pub(crate) fn acts(self) -> bool {
        self.does(1) == 1
    }

    pub(crate) fn says(self) -> Result<(), Unavailable> {
        if matches!(self, Self::Refuse | Self::Deny) { Err(Unavailable) } else { Ok(()) }
    }
}

impl Hardware {
    pub(crate) fn take_answer(&mut self) -> Answer {
        let answer = std::mem::take(&mut self.next_answer);
        self.has_lied |= !matches!(answer, Answer::Obey | Answer::Refuse);
        answer
    }

    pub(crate) fn change_page_state(
        &mut self,
        first: Frame,
        size: PageSize,
        to: PageOperation,
    ) -> Result<(), Unavailable> {
        first.span(size.pages()).for_each(|frame| self.check_crossing(frame));
        let answer = self.take_answer();
        let count = answer.does(size.pages() as usize);
        let is_huge = to == PageOperation::PRIVATE && count == PageSize::Size2M.pages() as usize;
        for frame in first.span(count as u64) {
            let owner = (to == PageOperation::PRIVATE && !is_huge).then_some(frame);
            self.assign(self.mapping[frame.number() as usize], owner);
        }
        if is_huge {
            self.rmp.update(self.mapping[first.number() as usize], size, Some(first)).or(Err(Unavailable))?;
        }
        answer.says()
    }
}
