//! Containers' roots, judged by umoci, skopeo, fsck.erofs, veritysetup and another project's reader of EROFS.

mod folders;
mod layers;
mod limits;
mod make;
mod process;
mod read;
mod registry;
mod sources;
