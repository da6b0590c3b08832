//! Writing metrics in Prometheus' text format.

use std::fmt::Write;

/// A page of metrics that is being written. Each sample belongs to the metric that was begun last.
#[derive(Default)]
pub struct Exposition {
    text: String,
    name: &'static str,
}

impl Exposition {
    /// Begins a gauge.
    pub fn gauge(&mut self, name: &'static str, help: &str) {
        self.begin(name, help, "gauge");
    }

    /// Begins a counter.
    pub fn counter(&mut self, name: &'static str, help: &str) {
        self.begin(name, help, "counter");
    }

    /// Adds a sample. The values of its labels may be any text.
    pub fn sample(&mut self, labels: &[(&str, &str)], value: i64) {
        self.text += self.name;
        for (index, (name, value)) in labels.iter().enumerate() {
            self.text.extend([if index == 0 { "{" } else { "," }, name, "=\""]);
            for c in value.chars() {
                match c {
                    '\\' | '"' => self.text.extend(['\\', c]),
                    '\n' => self.text += "\\n",
                    _ => self.text.push(c),
                }
            }
            self.text.push('"');
        }
        // Writing to a String cannot fail.
        let _ = writeln!(self.text, "{} {value}", if labels.is_empty() { "" } else { "}" });
    }

    /// The finished page.
    pub fn into_text(self) -> String {
        self.text
    }

    fn begin(&mut self, name: &'static str, help: &str, kind: &str) {
        self.name = name;
        self.text += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_label_value_can_end_its_line() {
        let mut out = Exposition::default();
        out.gauge("m", "Help.");
        out.sample(&[], 1);
        out.sample(&[("a", "\"} 1\n\\"), ("b", "")], -2);
        assert_eq!(
            out.into_text(),
            "# HELP m Help.\n# TYPE m gauge\nm 1\nm{a=\"\\\"} 1\\n\\\\\",b=\"\"} -2\n"
        );
    }
}
