//! The policy, applied to a call that has descriptors and no path.

use super::descriptors::Open;
use super::request::Request;
use super::resolve::path_of;
use super::server::{Server, Stop};
use crate::policy::{Access, FORBIDDEN, Target};
use confine_abi::calls::{Argument, Arguments, Call};
use confine_abi::filter::Verdict;
use std::path::Path;
use syscalls::Sysno;

fn target<'a>(file: &Open, path: &'a Path) -> Target<'a> {
    Target { path, inodes: [Some(file.inode), None], is_linked: file.is_linked }
}

impl Server {
    /// `arguments` are normalized.
    pub fn judge(&self, call: Call, arguments: &Arguments) -> Result<(), Stop> {
        let number = call.number.id() as u32;
        let is_descriptor = |index: &usize| {
            matches!(call.arguments[*index], Argument::Descriptor | Argument::Folder)
                || (call.number, *index) == (Sysno::mmap, 4)
        };
        let entries = || {
            (0..call.arguments.len())
                .filter(is_descriptor)
                .filter_map(|index| Some((index, self.descriptors.get(arguments[index]).ok()?)))
        };
        let file = entries().next().filter(|(index, _)| *index == 0).map(|(_, entry)| entry.file);
        let path = file
            .as_ref()
            .filter(|_| self.policy.asks_for_file(number))
            .map(|file| path_of(file))
            .transpose()?;
        let rule_for = |arguments: &Arguments| {
            let found = file.as_ref().zip(path.as_deref()).map(|(file, path)| target(file, path));
            *self.policy.judge(
                number,
                arguments,
                found,
                file.as_ref().is_some_and(|file| file.kind.is_socket()),
            )
        };
        // Only a rule that names the original's number holds for a duplicate.
        let for_aliases = entries().flat_map(|(index, entry)| {
            let aliases: Vec<_> = entry.aliases.iter().copied().collect();
            let as_alias = move |alias| {
                rule_for(&std::array::from_fn(|at| if at == index { alias } else { arguments[at] }))
            };
            aliases.into_iter().map(as_alias).filter(move |rule| rule.masks[index] != 0)
        });
        let refusal =
            [rule_for(arguments)].into_iter().chain(for_aliases).find(|rule| rule.verdict != Verdict::ALLOW);
        refusal.map_or(Ok(()), |rule| Err(Stop::Refused(rule.verdict, path.clone())))
    }

    /// For a change of mode, owner or times through a descriptor, which needs no more than read access to it.
    pub fn judge_change(&self, request: &Request, file: &Open) -> Result<(), Stop> {
        let path = path_of(file)?;
        let number = request.call.number.id() as u32;
        let verdict = match file.origin.named {
            true => self.policy.judge_path(number, &request.asked, target(file, &path), Access::Write),
            false => FORBIDDEN,
        };
        if verdict == Verdict::ALLOW { Ok(()) } else { Err(Stop::Refused(verdict, Some(path))) }
    }
}
