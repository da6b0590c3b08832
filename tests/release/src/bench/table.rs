//! Prints benchmark results as text. A table is printed whole, so that those which end together do not mix.

use std::fmt::Write;

/// A titled table of measurements.
pub struct Table(String);

impl Table {
    pub fn new(title: &str) -> Table {
        Table(format!("\n{title}\n"))
    }

    pub fn row(&mut self, label: &str, value: f64, unit: &str) {
        self.line(label, value, unit);
    }

    /// A peer's figure, with its ratio to keylet's.
    pub fn peer(&mut self, label: &str, value: f64, unit: &str, keylet: f64) {
        self.line(label, value, &format!("{unit:<12}{:>8.2} x keylet's", value / keylet));
    }

    pub fn print(self) {
        print!("{}", self.0);
    }

    fn line(&mut self, label: &str, value: f64, rest: &str) {
        let decimals = usize::from(value < 100.0 && value.fract() != 0.0);
        let _ = writeln!(self.0, "  {label:<56}{value:>12.decimals$} {rest}");
    }
}
