//! Text with placeholders such as `{name}`, with which one configuration serves every box.

use std::fmt::{self, Display};

use crate::identity::NameError;

/// Text in which each `{...}` is a [`Placeholder`]. A brace without a partner is ordinary text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Template(String);

/// What stands between a pair of braces. Its first word is read in any letter case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placeholder<'a> {
    /// `{name}`: the name that the box has enrolled under.
    Name,
    /// `{label:KEY}`: the box's label on the inventory.
    Label(&'a str),
    /// `{hostname}`
    HostName,
    /// `{serial}`
    Serial,
    /// `{mac:INTERFACE}`
    Mac(&'a str),
    Unknown,
}

/// Gives the value of a placeholder. Its second argument is the placeholder as it is written, without the braces.
pub type Values<'a> = dyn FnMut(Placeholder, &str) -> Result<String, NameError> + 'a;

impl Template {
    pub fn new(text: &str) -> Self {
        Self(text.trim().to_owned())
    }

    /// The text with each placeholder replaced by its value.
    pub fn fill(&self, values: &mut Values) -> Result<String, NameError> {
        let (mut text, mut rest) = (String::new(), self.0.as_str());
        while let Some((before, (written, after))) =
            rest.split_once('{').and_then(|(before, after)| Some((before, after.split_once('}')?)))
        {
            text.extend([before, &values(Placeholder::of(written), written)?]);
            rest = after;
        }
        Ok(text + rest)
    }

    /// The text as it might be on some box, to check its form with. `visit` is shown each placeholder.
    pub fn example(&self, visit: &mut dyn FnMut(Placeholder, &str)) -> String {
        let filled = self.fill(&mut |placeholder, written| {
            visit(placeholder, written);
            Ok("x".to_owned())
        });
        filled.unwrap_or_default()
    }
}

impl<'a> Placeholder<'a> {
    fn of(written: &'a str) -> Self {
        let (kind, argument) = written.split_once(':').unwrap_or((written, ""));
        match (kind.trim().to_ascii_lowercase().as_str(), argument.trim()) {
            ("name", "") => Self::Name,
            ("hostname", "") => Self::HostName,
            ("serial", "") => Self::Serial,
            ("mac", interface) if !interface.is_empty() && !interface.contains('/') => Self::Mac(interface),
            ("label", key) if crate::labels::checked(key, "").is_ok() => Self::Label(key),
            _ => Self::Unknown,
        }
    }
}

impl Display for Template {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placeholders_are_found_and_values_are_not_searched_for_more() {
        for (text, expected) in [
            (" a-{Name}.{ label : example.com/Site } ", r#"a-{Name}.{Label("example.com/Site")}"#),
            ("{serial}{mac:eth0}{hostname}", r#"{Serial}{Mac("eth0")}{HostName}"#),
            ("{uuid} {label} {label:a b} {mac:../x} {name:x} {}", &["{Unknown}"; 6].join(" ")),
            ("a} {b", "a} {b"),
        ] {
            let filled = Template::new(text).fill(&mut |placeholder, _| Ok(format!("{{{placeholder:?}}}")));
            assert_eq!(filled.unwrap(), expected);
        }
    }
}
