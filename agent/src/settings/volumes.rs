//! `volumes`: Secrets and ConfigMaps whose keys are kept as files.

use std::path::PathBuf;
use std::time::Duration;

use keylet_core::limits;
use keylet_kube::api::volume::SourceKind;
use keylet_kube::calendar::parse_duration;
use keylet_kube::template::Template;

use super::reader::{Field, FieldError, Reader, Section};
use super::{ExtraCertificate, Output};

/// One entry of `volumes`: an object, and the directory to deliver its keys to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    pub kind: SourceKind,
    /// The object's `NAMESPACE/NAME`.
    pub object: Template,
    pub output: Output,
    pub refresh: Refresh,
    /// The `dir` of the entry of `certificates` whose certificate reads the object. `None` means the box's own.
    pub reader_dir: Option<PathBuf>,
}

/// When a volume is compared with its object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refresh {
    AtCheckIn,
    Every(Duration),
    Watch,
}

impl Reader<'_> {
    pub fn volumes(
        &mut self,
        list: Field,
        certificates: &[ExtraCertificate],
    ) -> Result<Vec<Volume>, FieldError> {
        let mut volumes = Vec::new();
        for item in list.items_up_to(limits::volumes::ENTRIES)? {
            let mut section = Section::new(item)?;
            let secret = section.field("secret");
            let config_map = section.field("configMap");
            let dir = section.field("dir");
            let group = section.field("group");
            let on_change = section.field("onChange");
            let refresh = section.field("refresh");
            let app = section.field("app");
            self.check_keys(section)?;

            let (kind, object) = match (self.object_name(secret)?, self.object_name(config_map)?) {
                (Some(object), None) => (SourceKind::Secret, object),
                (None, Some(object)) => (SourceKind::ConfigMap, object),
                _ => return Err(item.error("each needs either `secret` or `configMap`")),
            };
            volumes.push(Volume {
                output: self.output(item, [dir, group, on_change])?,
                refresh: refresh.read(parse_refresh)?.unwrap_or(Refresh::AtCheckIn),
                reader_dir: ExtraCertificate::dir_of_app(certificates, app)?,
                kind,
                object,
            });
        }
        Ok(volumes)
    }
}

fn parse_refresh(text: &str) -> Result<Refresh, &'static str> {
    let interval = parse_duration(text).ok().filter(|interval| *interval >= Duration::from_secs(1));
    let refresh =
        interval.map(Refresh::Every).or(text.eq_ignore_ascii_case("watch").then_some(Refresh::Watch));
    refresh.ok_or("expected `watch`, or a duration of at least 1s, such as 15m")
}
