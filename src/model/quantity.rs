//! Kubernetes quantities, held exactly.

use std::{
    cmp::Ordering,
    fmt,
    iter::Sum,
    ops::{Add, Sub},
    str::FromStr,
};

use super::truncated;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A whole number of billionths, which is the finest precision Kubernetes keeps.
///
/// As in Kubernetes, finer input rounds away from zero and magnitudes stop at 2⁶³ − 1. The
/// notation is remembered for printing and ignored by comparisons.
#[derive(Clone, Copy, Default)]
// An i128 would otherwise pad every quantity in the cache to 32 bytes.
#[repr(Rust, packed(8))]
pub struct Quantity {
    nanos: i128,
    notation: Notation,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Notation {
    #[default]
    Decimal,
    Binary,
    Exponent,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{text:?} is not a quantity: {problem}")]
pub struct QuantityError {
    text: String,
    problem: &'static str,
}

impl Quantity {
    pub const ZERO: Self = Self { nanos: 0, notation: Notation::Decimal };

    pub fn from_millis(millis: i64) -> Self {
        Self::new(i128::from(millis) * NANOS_PER_MILLI, Notation::Decimal)
    }

    pub fn from_bytes(bytes: i64) -> Self {
        Self::new(i128::from(bytes) * NANOS_PER_UNIT, Notation::Binary)
    }

    pub fn from_count(count: i64) -> Self {
        Self::new(i128::from(count) * NANOS_PER_UNIT, Notation::Decimal)
    }

    /// Thousandths, rounded up. Never saturates.
    pub fn millis(self) -> i128 {
        -divide::<6>(-self.nanos)
    }

    /// Whole units, rounded up.
    pub fn units(self) -> i64 {
        saturate(-divide::<9>(-self.nanos))
    }

    /// Thousandths, rounded down. Never saturates.
    pub fn millis_down(self) -> i128 {
        divide::<6>(self.nanos)
    }

    pub fn is_positive(self) -> bool {
        self.nanos > 0
    }

    fn new(nanos: i128, notation: Notation) -> Self {
        Self { nanos: nanos.clamp(-MAX_NANOS, MAX_NANOS), notation }
    }
}

/// Divides by 10^`POWER`, rounding down. 128-bit division is slow, so the factors of two are shifted out first.
/// Nearly every quantity then fits in 64 bits.
fn divide<const POWER: u32>(number: i128) -> i128 {
    let (shifted, fives) = (number >> POWER, const { 5_i64.pow(POWER) });
    i64::try_from(shifted)
        .map_or_else(|_| shifted.div_euclid(fives.into()), |narrow| narrow.div_euclid(fives).into())
}

impl FromStr for Quantity {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, QuantityError> {
        let error = |problem| QuantityError { text: truncated(text, 40).to_owned(), problem };
        let trimmed = text.trim();
        let unsigned = trimmed.strip_prefix(['+', '-']).unwrap_or(trimmed);
        let (whole, rest) = split_digits(unsigned);
        let (fraction, suffix) = rest.strip_prefix('.').map_or(("", rest), split_digits);
        if whole.is_empty() && fraction.is_empty() {
            return Err(error("it must start with a number, as in 250m or 1.5Gi"));
        }
        let (notation, power_of_ten, multiplier) = parse_suffix(suffix).ok_or_else(|| {
            error("the suffix must be one of n u m k M G T P E, Ki Mi Gi Ti Pi Ei, or a whole exponent such as e6")
        })?;
        let nanos = scale_digits(whole, fraction, power_of_ten.saturating_add(9), multiplier);
        Ok(Self::new(if trimmed.starts_with('-') { -nanos } else { nanos }, notation))
    }
}

fn split_digits(text: &str) -> (&str, &str) {
    text.split_at(text.bytes().take_while(u8::is_ascii_digit).count())
}

/// The notation, power of ten and binary multiplier that a suffix stands for.
fn parse_suffix(suffix: &str) -> Option<(Notation, i64, i128)> {
    if let Some(step) = DECIMAL_SUFFIXES.iter().position(|known| *known == suffix) {
        return Some((Notation::Decimal, 3 * step as i64 - 9, 1));
    }
    if let Some(step) = BINARY_SUFFIXES.iter().position(|known| *known == suffix) {
        return Some((Notation::Binary, 0, 1 << (10 * step)));
    }
    Some((Notation::Exponent, suffix.strip_prefix(['e', 'E'])?.parse().ok()?, 1))
}

/// `whole.fraction × 10^shift × multiplier`, rounded up and saturating, for any number of digits.
fn scale_digits(whole: &str, fraction: &str, shift: i64, multiplier: i128) -> i128 {
    let digits = || whole.bytes().chain(fraction.bytes()).map(|digit| i128::from(digit - b'0'));
    let count = whole.len() + fraction.len();
    let point = (whole.len() as i64).saturating_add(shift);
    let before_point = point.clamp(0, count as i64) as usize;
    let trailing_zeros = point.saturating_sub(count as i64).clamp(0, 40) as u32;

    let integer = digits()
        .take(before_point)
        .fold(0_i128, |sum, digit| sum.saturating_mul(10).saturating_add(digit))
        .saturating_mul(10_i128.saturating_pow(trailing_zeros));

    // Long multiplication of the digits after the point, least significant first. Zeros implied by
    // a negative `point` need no step: they occur only without a multiplier, when nothing carries.
    let (carry, inexact) =
        digits().rev().take(count - before_point).fold((0, false), |(carry, inexact), digit| {
            let product = digit * multiplier + carry;
            (product / 10, inexact || product % 10 != 0)
        });
    integer.saturating_mul(multiplier).saturating_add(carry + i128::from(inexact))
}

/// Formats for people: the exact form if that is short, and otherwise rounded bytes, such as `933Mi`. Use
/// [`Quantity::exact`] for text that a program will read.
impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.readable(3))
    }
}

impl Quantity {
    /// Formats two quantities for one message, with enough digits that different quantities look different.
    pub fn format_distinctly(self, other: Self) -> [String; 2] {
        let mut pairs = (3..=12).map(|digits| [self, other].map(|quantity| quantity.readable(digits)));
        let is_clear = |[a, b]: &[String; 2]| (a.parse::<Self>() == b.parse()) == (self == other);
        pairs.find(is_clear).unwrap_or_else(|| [self.exact(), other.exact()])
    }

    /// No count of cores or devices reaches a million, so a quantity that large is shown as bytes whatever its
    /// notation.
    fn readable(self, digits: i32) -> String {
        let exact = self.exact();
        let is_bytes = self.notation == Notation::Binary || self.nanos.abs() >= NANOS_PER_UNIT << 20;
        let is_long = exact.bytes().filter(u8::is_ascii_digit).count() > 4;
        // A node with 31.95Gi must not seem to hold 32Gi.
        let digits = digits + i32::from(self.units() >= 10 << 30);
        if is_bytes && is_long { rounded_bytes(self.units(), digits) } else { exact }
    }

    /// The canonical form: no fraction, and the largest suffix that loses nothing.
    pub fn exact(self) -> String {
        if self.nanos == 0 {
            return "0".into();
        }
        let units = self.nanos / NANOS_PER_UNIT;
        if self.notation == Notation::Binary && self.nanos % NANOS_PER_UNIT == 0 && units.abs() >= 1024 {
            let (number, step) = factor_out(units, 1024, BINARY_SUFFIXES.len() - 1);
            return format!("{number}{}", BINARY_SUFFIXES[step]);
        }
        let (number, step) = factor_out(self.nanos, 1000, DECIMAL_SUFFIXES.len() - 1);
        match (self.notation, 3 * step as i32 - 9) {
            (Notation::Exponent, exponent) if exponent != 0 => format!("{number}e{exponent}"),
            _ => format!("{number}{}", DECIMAL_SUFFIXES[step]),
        }
    }
}

/// Formats bytes in the largest binary unit that gives a number of at least 1.
pub(super) fn rounded_bytes(bytes: i64, digits: i32) -> String {
    let step = bytes.unsigned_abs().checked_ilog(1024).unwrap_or(0) as usize;
    rounded(bytes as f64 / 1024_f64.powi(step as i32), digits) + BINARY_SUFFIXES[step]
}

/// Rounds to `digits` digits, but never drops a digit before the decimal point.
pub(super) fn rounded(value: f64, digits: i32) -> String {
    let whole_digits = value.abs().max(1.0).log10() as i32 + 1;
    let scale = 10_f64.powi((digits - whole_digits).max(0));
    ((value * scale).round() / scale).to_string()
}

/// Divides by `base` while that leaves no remainder. Returns the quotient and the number of divisions.
fn factor_out(mut number: i128, base: i128, max_times: usize) -> (i128, usize) {
    let mut times = 0;
    while times < max_times && number % base == 0 {
        number /= base;
        times += 1;
    }
    (number, times)
}

impl fmt::Debug for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.exact())
    }
}

impl PartialEq for Quantity {
    fn eq(&self, other: &Self) -> bool {
        self.nanos == other.nanos
    }
}

impl Eq for Quantity {}

impl PartialOrd for Quantity {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Quantity {
    fn cmp(&self, other: &Self) -> Ordering {
        { self.nanos }.cmp(&{ other.nanos })
    }
}

impl Add for Quantity {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self::new(self.nanos + other.nanos, if self.nanos == 0 { other.notation } else { self.notation })
    }
}

impl Sub for Quantity {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self::new(self.nanos - other.nanos, self.notation)
    }
}

impl Sum for Quantity {
    fn sum<I: Iterator<Item = Self>>(quantities: I) -> Self {
        quantities.fold(Self::ZERO, Add::add)
    }
}

impl Serialize for Quantity {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.exact())
    }
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(QuantityVisitor)
    }
}

struct QuantityVisitor;

impl de::Visitor<'_> for QuantityVisitor {
    type Value = Quantity;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a quantity such as 250m or 1.5Gi")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Quantity, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Quantity, E> {
        Ok(Quantity::from_count(number))
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Quantity, E> {
        Ok(Quantity::from_count(saturate(number.into())))
    }

    /// A bare `0.1` arrives as a float. Its shortest decimal form is what the user wrote, and
    /// what kubectl would send, so no arithmetic is done on the float.
    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Quantity, E> {
        self.visit_str(&number.to_string())
    }
}

pub(super) fn saturate(wide: i128) -> i64 {
    wide.clamp(i64::MIN.into(), i64::MAX.into()) as i64
}

const NANOS_PER_MILLI: i128 = 1_000_000;
const NANOS_PER_UNIT: i128 = 1_000_000_000;
const MAX_NANOS: i128 = i64::MAX as i128 * NANOS_PER_UNIT;
const DECIMAL_SUFFIXES: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
const BINARY_SUFFIXES: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn parsed(text: &str) -> Quantity {
        text.parse().unwrap()
    }

    #[test]
    fn displays_long_byte_amounts_rounded_in_a_binary_unit() {
        for (written, shown) in [
            ("978270031", "933Mi"),
            ("1470157273", "1.37Gi"),
            ("262144k", "250Mi"),
            ("16265432Ki", "15.51Gi"),
            ("1.2Gi", "1.2Gi"),
            ("1536Mi", "1536Mi"),
            ("500M", "500M"),
            ("12345m", "12345m"),
            ("250000", "250k"),
        ] {
            assert_eq!(parsed(written).to_string(), shown);
        }
        assert_eq!(parsed("250Mi").format_distinctly(parsed("262200000")), ["250Mi", "250.1Mi"]);
    }

    #[test]
    fn prints_the_canonical_form() {
        for (written, canonical) in [
            ("0.5", "500m"),
            (".5", "500m"),
            ("+5.", "5"),
            ("2000m", "2"),
            ("250000000n", "250m"),
            ("1500u", "1500u"),
            ("-0.0Gi", "0"),
            ("1.5Gi", "1536Mi"),
            ("1.2Gi", "1288490188800m"),
            ("0.5Ki", "512"),
            ("0.9765625Ki", "1k"),
            ("262144000", "262144k"),
            ("1E", "1E"),
            ("1E3", "1e3"),
            ("12e+5", "1200e3"),
            ("1e-3", "1e-3"),
            ("10e-1", "1"),
            ("-1.5", "-1500m"),
            (" 1Mi ", "1Mi"),
        ] {
            assert_eq!(parsed(written).exact(), canonical, "{written}");
        }
    }

    #[test]
    fn rounds_away_from_zero_below_a_billionth() {
        assert_eq!(parsed("0.1n"), parsed("1n"));
        assert_eq!(parsed("-1e-9223372036854775808"), parsed("-1n"));
        assert_eq!(parsed("1.0000000000000000000000000000000000000000000001Ki"), parsed("1024000000001n"));
    }

    #[test]
    fn saturates_at_the_largest_magnitude() {
        for huge in ["8Ei", "1e400", "1e9223372036854775807", &"9".repeat(500)] {
            assert_eq!(parsed(huge).units(), i64::MAX, "{huge}");
        }
        assert_eq!(parsed("0e9223372036854775807"), Quantity::ZERO);
        assert_eq!((parsed("8Ei") + parsed("8Ei")).units(), i64::MAX);
    }

    #[test]
    fn rounds_millibytes_up_to_bytes() {
        assert_eq!(parsed("1288490188800m").units(), 1_288_490_189);
        assert_eq!((parsed("499999001n").millis(), parsed("499999001n").millis_down()), (500, 499));
    }

    #[test]
    fn refuses_what_is_not_a_quantity() {
        for text in
            ["", ".", "-", "Mi", "1K", "1mi", "1GB", "1 Gi", "1e", "1e1.5", "1.2.3", "--1", "1,5", "٣"]
        {
            assert!(text.parse::<Quantity>().is_err(), "{text}");
        }
    }

    #[test]
    fn reads_bare_numbers() {
        let read: Vec<Quantity> = serde_json::from_str("[2, 0.1, 1.1, 129e6, 18446744073709551615]").unwrap();
        assert_eq!(read, ["2", "100m", "1100m", "129M", "8Ei"].map(parsed));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn printing_loses_nothing(
            text in r"[+-]?[0-9]{1,22}(\.[0-9]{0,22})?([numkMGTPE]|[KMGTPE]i|[eE][+-]?[0-9]{1,2})?"
        ) {
            let quantity = parsed(&text);
            prop_assert_eq!(parsed(&quantity.exact()), quantity);
            prop_assert!(!quantity.exact().contains('.'));
        }

        #[test]
        fn agrees_with_plain_fractions(numerator in 0..1_000_000_000_u128, places in 0..12_u32, step in 0..4_usize) {
            let denominator = 10_u128.pow(places);
            let number = format!("{}.{:02$}", numerator / denominator, numerator % denominator, places as usize);
            let binary = (numerator * 1_000_000_000 * 1024_u128.pow(step as u32)).div_ceil(denominator);
            prop_assert_eq!(parsed(&format!("{number}{}", BINARY_SUFFIXES[step])).nanos as u128, binary);
            let decimal = (numerator * 1000_u128.pow(step as u32)).div_ceil(denominator);
            prop_assert_eq!(parsed(&format!("{number}{}", DECIMAL_SUFFIXES[step])).nanos as u128, decimal);
            prop_assert_eq!(parsed(&format!("{number}e{}", 3 * step as i32 - 9)).nanos as u128, decimal);
        }

        #[test]
        fn arbitrary_text_is_refused_or_survives_printing_and_parsing(text in r"[-+.0-9eEiKMmné ]{0,12}") {
            if let Ok(quantity) = text.parse::<Quantity>() {
                prop_assert_eq!(parsed(&quantity.exact()), quantity);
            }
        }
    }
}
