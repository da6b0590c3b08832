//! Bringing one volume up to date with its object. While that fails, the files stay as they are.

use std::io;

use keylet_core::limits;
use keylet_kube::api::lease::HookState;
use keylet_kube::api::volume::{Source, Version};
use keylet_kube::api::{ApiError, Client};
use smol::channel::Sender;

use super::files::{self, VolumeWriter};
use crate::handoff::output_dir::OutputDir;
use crate::settings::Output;
use crate::status::VolumePublisher;
use crate::system::System;

/// Compares one volume with its object, and replaces the files when they differ.
pub struct VolumeUpdater<'a> {
    pub output: &'a Output,
    pub source: &'a Source,
    pub system: &'a System,
    pub publisher: &'a VolumePublisher,
    pub hook_due: Sender<()>,
    /// The version that is recorded on disk, and a later one that has turned out to have the same contents.
    pub same_as: Option<(Version, Version)>,
}

/// Why a volume is not up to date.
pub enum UpdateError {
    Api(ApiError),
    /// The directory cannot be used, so nothing was downloaded.
    Directory(io::Error),
    /// What was downloaded cannot be stored, as on a full disk.
    Write(io::Error),
}

impl VolumeUpdater<'_> {
    /// Reports what an earlier run has left, and runs its hook if that is still due. It needs no server.
    pub async fn resume(&mut self) {
        let Ok((dir, Some(_))) = self.read_disk().await else { return };
        let is_hook_due = self.system.unblock(move || (dir.remove_leftovers(), dir.is_hook_due()).1).await;
        self.note_hook(is_hook_due);
    }

    /// Makes the files those of the object. `latest` is its resourceVersion, where a watch has just told that.
    pub async fn update(&mut self, client: &mut Client, latest: Option<String>) -> Result<(), UpdateError> {
        let (dir, on_disk) = self.read_disk().await.map_err(UpdateError::Directory)?;
        if let Some(held) = self.held(on_disk.as_ref()) {
            let latest = match latest {
                Some(latest) => latest,
                None => Box::pin(self.source.resource_version(client, held)).await?,
            };
            if latest == held.resource_version {
                return Ok(());
            }
        }
        let replaced = Box::pin(self.replace(client, dir.clone(), on_disk.is_some())).await;
        if replaced.is_err() {
            let _ = self.system.unblock(move || dir.remove_leftovers()).await;
        }
        let (version, has_changed) = replaced?;
        self.publisher.update(&|report| report.version = Some(version.resource_version.clone()));
        if has_changed {
            log::info!(
                "{}: {} at version {}",
                self.output.dir.display(),
                self.source,
                version.resource_version
            );
            self.note_hook(true);
        }
        self.same_as = on_disk.filter(|_| !has_changed).zip(Some(version));
        Ok(())
    }

    /// Downloads the object. Returns its version, and whether the files have changed.
    async fn replace(
        &self,
        client: &mut Client,
        dir: OutputDir,
        may_keep: bool,
    ) -> Result<(Version, bool), UpdateError> {
        // This comes first, so that nothing is downloaded that cannot be kept.
        let checked = dir.clone();
        self.system.unblock(move || checked.check(&[])).await.map_err(UpdateError::Directory)?;
        let (mut download, clock) = (self.source.download(client).await?, self.system.clock());
        let (meter, random) = (download.meter(), clock.random());
        let transfer = async {
            let mut writer = self.system.unblock(move || VolumeWriter::new(dir, may_keep, random)).await?;
            while let Some(parts) = download.next().await? {
                let write =
                    move || parts.into_iter().try_for_each(|part| writer.write(part)).map(|()| writer);
                writer = self.system.unblock(write).await?;
            }
            Ok::<_, UpdateError>((writer, download.finish().await?))
        };
        let transferred = meter.unless_stalled(clock, limits::REQUEST_TIMEOUT, transfer).await;
        let (writer, version) = transferred.map_err(ApiError::Silence)??;
        let (source, recorded) = (self.source.clone(), version.clone());
        Ok((version, self.system.unblock(move || writer.finish(&source, &recorded)).await?))
    }

    /// The directory, and the version that is recorded there. It is read each time, so files that were deleted come back.
    async fn read_disk(&self) -> io::Result<(OutputDir, Option<Version>)> {
        let (output, source) = (self.output.clone(), self.source.clone());
        let read = move || OutputDir::of(&output).map(|dir| (files::held_version(&dir, &source), dir));
        let (on_disk, dir) = self.system.unblock(read).await?;
        let version = self.held(on_disk.as_ref()).map(|held| &held.resource_version);
        self.publisher.update(&|report| report.version = version.cloned());
        Ok((dir, on_disk))
    }

    /// The latest version whose contents the files are known to have.
    fn held<'a>(&'a self, on_disk: Option<&'a Version>) -> Option<&'a Version> {
        self.same_as
            .as_ref()
            .filter(|(recorded, _)| Some(recorded) == on_disk)
            .map(|(_, later)| later)
            .or(on_disk)
    }

    fn note_hook(&self, is_due: bool) {
        if !self.output.on_change.is_empty() {
            self.publisher.update(&|report| {
                report.hook = Some(if is_due { HookState::Running } else { HookState::Succeeded })
            });
            if is_due {
                let _ = self.hook_due.try_send(());
            }
        }
    }
}

impl From<ApiError> for UpdateError {
    fn from(error: ApiError) -> Self {
        Self::Api(error)
    }
}

impl From<io::Error> for UpdateError {
    fn from(error: io::Error) -> Self {
        Self::Write(error)
    }
}
