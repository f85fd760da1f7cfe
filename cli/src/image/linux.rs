//! `nsvsm image build --job`, `--memory`, `--relocatable` or `--keyed`: the image of a Linux guest.

use crate::failure::{Failure, OrBadInput};
use crate::files;
use anyhow::Context;
use clap::{ArgGroup, Args};
use std::ffi::OsStr;
use std::path::PathBuf;
use vm::image::Built;
use vm::{Job, LinuxRecipe, Parts, StockGuest};

#[derive(Args)]
#[command(
    next_help_heading = "A Linux guest, from these and --kernel, --initrd, --append and --base",
    group = ArgGroup::new("linux").multiple(true).conflicts_with_all(["input", "source", "window"])
)]
pub struct LinuxOptions {
    /// The x86-64 program or the script that the guest runs, and nothing else. With neither this nor --kernel
    /// nor --initrd, the guest has a shell, and is a debug image.
    #[arg(long, value_name = "FILE", group = "linux", conflicts_with = "initrd")]
    job: Option<PathBuf>,
    /// Puts a file in the job's working directory. May be repeated.
    #[arg(long, value_name = "FILE", requires = "job")]
    copy: Vec<PathBuf>,
    /// Before its job, the guest attests any nonce that L1 gives it, for `nsvsm guest run --evidence`. So its
    /// reports cannot vouch for data of the job's own, such as a key.
    #[arg(long, requires = "job")]
    evidence: bool,
    /// The guest's memory, such as 512M [default: 256M].
    #[arg(long, value_name = "SIZE", value_parser = vm::parse_memory, group = "linux")]
    memory: Option<u64>,
    /// Leaves the base, the memory and the vCPUs to `nsvsm guest run`, so that all replicas have one measurement.
    #[arg(long, group = "linux", conflicts_with_all = ["base", "memory", "cpus"])]
    relocatable: bool,
    /// Builds it for `nsvsm guest run --keyed`, with a memory key of its own.
    #[arg(long, group = "linux", conflicts_with = "base")]
    keyed: bool,
    /// The most vCPUs that it can be run with [default: 2].
    #[arg(long, value_name = "N", requires = "linux")]
    cpus: Option<u8>,
}

impl LinuxOptions {
    /// Whether a Linux guest is to be built.
    pub fn are_given(&self) -> bool {
        self.memory.is_some() || self.job.is_some() || self.keyed || self.relocatable
    }

    /// `recipe` has the options that other kinds of image take too.
    pub fn build(&self, mut recipe: LinuxRecipe) -> Result<Built, Failure> {
        recipe.job = self.read_job()?;
        recipe.memory = self.memory;
        recipe.cpus = self.cpus;
        recipe.relocatable = self.relocatable;
        recipe.keyed = self.keyed;
        recipe.answers = self.evidence;
        recipe.check().or_bad_input()?;
        if let Some(opening) = recipe.opening().filter(|_| recipe.policy.is_none()) {
            eprintln!("note: this is a debug image, which L1 can read and steer: {opening}");
        }
        let stock = recipe.needs_stock().then(|| StockGuest::prepare(&Parts::open()?)).transpose()?;
        recipe.build(stock.as_ref()).or_bad_input()
    }

    fn read_job(&self) -> Result<Option<Job>, Failure> {
        let named = |path: &PathBuf| {
            let contents = files::read(path, LinuxRecipe::MAX_INPUT_SIZE)?;
            let name = path.file_name().and_then(OsStr::to_str);
            let name = name.with_context(|| format!("the name of {} is not UTF-8", path.display()));
            Ok((name.or_bad_input()?.to_owned(), contents))
        };
        let files = self.job.iter().chain(&self.copy).map(named).collect::<Result<Vec<_>, Failure>>()?;
        let program = files.first().map(|(name, _)| name.clone());
        program.map(|name| Job::running(&name, files)).transpose().or_bad_input()
    }
}
