//! The placeholders of `volumes`, `tokens` and `certificates`: checking them when they are read, and filling them in.

use keylet_core::limits;
use keylet_kube::api::volume::NamespacedName;
use keylet_kube::identity::{NameError, NodeName};
use keylet_kube::template::{Placeholder, Template};
use keylet_platform::machine;

use super::reader::{Field, FieldError, Reader};

/// The box's labels on the inventory that have been read, each with its value if the box has that label.
pub type BoxLabels = Vec<(String, Option<String>)>;

/// What the placeholders stand for on this box, beside the facts of its hardware.
pub struct PlaceholderValues<'a> {
    /// `None` before the box has enrolled.
    pub name: Option<NodeName>,
    pub labels: &'a [(String, Option<String>)],
}

impl PlaceholderValues<'_> {
    /// Fills in `template`, with each value in lower case.
    pub fn fill(&self, template: &Template) -> Result<String, NameError> {
        template
            .fill(&mut |placeholder, written| Ok(self.value_of(placeholder, written)?.to_ascii_lowercase()))
    }

    fn value_of(&self, placeholder: Placeholder, written: &str) -> Result<String, NameError> {
        match placeholder {
            Placeholder::Name => self.name.as_ref().map(NodeName::to_string).ok_or(NameError::NotKnownYet),
            Placeholder::Label(key) => {
                let (_, value) =
                    self.labels.iter().find(|(read, _)| read == key).ok_or(NameError::NotKnownYet)?;
                value.clone().ok_or_else(|| NameError::NoLabel(key.to_owned()))
            }
            Placeholder::Unknown => Err(NameError::UnknownPlaceholder(written.to_owned())),
            _ => hardware_value(placeholder, &machine::host_name()),
        }
    }

    /// Fills in the template of a `NAMESPACE/NAME`.
    pub fn object_name(&self, template: &Template) -> Result<NamespacedName, NameError> {
        let text = self.fill(template)?;
        text.parse().map_err(|_| NameError::InvalidResult(text))
    }
}

/// The value of `{serial}` or `{mac:INTERFACE}`. Any other placeholder gives `host_name`.
pub(super) fn hardware_value(placeholder: Placeholder, host_name: &str) -> Result<String, NameError> {
    match placeholder {
        Placeholder::Serial => {
            let serial = machine::serials().into_iter().next().ok_or(NameError::NoSerial)?.value;
            let words = serial.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
            Ok(words.collect::<Vec<_>>().join("-"))
        }
        Placeholder::Mac(interface) => machine::mac_address(interface)
            .map_err(|error| NameError::NoMac(interface.to_owned(), error.to_string())),
        _ => Ok(host_name.to_owned()),
    }
}

impl Reader<'_> {
    /// Notes the labels that `text` needs, and returns it as it might be on some box.
    ///
    /// An unknown placeholder counts as an unknown key does: the box may have been rolled back, and must go on renewing.
    pub fn check_placeholders(&mut self, field: Field, text: &str) -> String {
        Template::new(text).example(&mut |placeholder, written| {
            let cause = match placeholder {
                Placeholder::Label(key) if key.len() <= limits::JSON_KEY_BYTES => {
                    return self
                        .label_keys
                        .extend(Some(key.to_owned()).filter(|key| !self.label_keys.contains(key)));
                }
                Placeholder::Label(_) => {
                    format!("a box reads no label whose key is over {} bytes", limits::JSON_KEY_BYTES)
                }
                Placeholder::Unknown => NameError::UnknownPlaceholder(written.to_owned()).to_string(),
                _ => return,
            };
            self.note_unknown(field.error(cause));
        })
    }

    /// Reads the template of a `NAMESPACE/NAME`.
    pub fn object_name(&mut self, field: Field) -> Result<Option<Template>, FieldError> {
        let Some(text) = field.text()? else { return Ok(None) };
        self.check_placeholders(field, &text)
            .parse::<NamespacedName>()
            .map_err(|cause| field.error(cause))?;
        Ok(Some(Template::new(&text)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_put_in_lower_case_and_the_text_around_it_is_not() {
        let values = PlaceholderValues { name: None, labels: &[("site".into(), Some("Oslo".into()))] };
        assert_eq!(values.fill(&Template::new("Site {label:site}")).unwrap(), "Site oslo");
    }
}
