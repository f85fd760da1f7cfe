//! Reading the command lines back from a Linux guest's image.

use crate::Plan;
use linux_loader::{SECOND_LINE, Table};
use snp_abi::Gpa;

/// What an image tells its kernel, without the final NUL. Another builder's bytes need not be UTF-8.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CommandLines<'a> {
    /// For every launch but those on dedicated vCPUs.
    pub usual: &'a [u8],
    /// `None` if the image cannot run on dedicated vCPUs.
    pub dedicated: Option<&'a [u8]>,
}

impl Plan {
    /// `None` unless this is a Linux image that this version understands, and its digest covers the lines.
    pub fn command_lines(&self) -> Option<CommandLines<'_>> {
        // The distance is that of version 0.1.0 too.
        let distance = Table::CommandLine.offset() - Table::Board.offset();
        let address = self.board_page()?.frame.start().0.checked_add(distance)?;
        let (usual, dedicated) = self.page_at(Gpa(address))?.split_at(SECOND_LINE);
        let dedicated = self.board()?.dedicable.then(|| until_nul(dedicated));
        Some(CommandLines { usual: until_nul(usual), dedicated })
    }
}

fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}
