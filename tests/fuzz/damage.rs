//! Damages valid input. Such input gets further into a parser than random bytes do.

use fastrand::Rng;
use serde_json::{Value, json};

#[rustfmt::skip]
const FRAGMENTS: &[&str] = &[
    "", " ", "0", "-1", "1e400", "1e-400", "0.0000000001", "9223372036854775807", "-9223372036854775808", "4294967295",
    "99999999999999999999999999999999999999999Ei", "8Ei", "NaN", "inf", "101%", "4294967295%", "9999999999d", "1ns",
    "0001-01-01T00:00:00Z", "9999-12-29T00:00:00Z", "-009999-01-03T00:00:00Z", "é", "𝕏\u{301}", "\u{0}", "\u{1b}[2J", "\n", "\t",
    "\"", "'", "\\", "(", ")", "[", "]", "{", "}", ",", ":", "=", "!", "/", "*", "&a", "*a", "<<", "---", "#", "%", "--",
];

pub fn text(rng: &mut Rng, sound: &str) -> String {
    let mut letters: Vec<char> = sound.chars().collect();
    for _ in 0..rng.usize(1..4) {
        let from = rng.usize(..=letters.len());
        let to = letters.len().min(from + rng.choice([0, 0, 1, 3, usize::MAX / 2]).unwrap());
        let copies = if rng.u8(..20) == 0 { 300 } else { 1 };
        letters.splice(from..to, rng.choice(FRAGMENTS).unwrap().repeat(copies).chars());
    }
    letters.into_iter().collect()
}

/// Damages one part of `value`. The new part usually has the same type, so that the object still decodes
/// and its numbers get used.
pub fn value(rng: &mut Rng, value: &mut Value) {
    let goes_deeper = rng.u8(..30) > 0;
    match value {
        Value::Object(map) if goes_deeper && !map.is_empty() => {
            let at = weighted(rng, map.values());
            self::value(rng, map.values_mut().nth(at).unwrap());
        }
        Value::Array(items) if goes_deeper && !items.is_empty() => {
            let at = weighted(rng, items.iter());
            self::value(rng, &mut items[at]);
        }
        Value::String(sound) if goes_deeper => {
            *sound = match serde_json::from_str::<Value>(sound) {
                Ok(mut inner) if inner.is_object() => {
                    self::value(rng, &mut inner);
                    inner.to_string()
                }
                _ if rng.bool() => text(rng, sound),
                _ => rng.choice(&FRAGMENTS[..21]).unwrap().to_string(),
            }
        }
        Value::Number(_) if goes_deeper => {
            let whole = [0, -1, i32::MAX.into(), i32::MIN.into(), u32::MAX.into(), i64::MAX, i64::MIN]
                .map(Value::from);
            *value =
                rng.choice([&whole[..], &[json!(u64::MAX), json!(1e300), json!(1e-300)]].concat()).unwrap();
        }
        _ => {
            *value = rng
                .choice([Value::Null, json!([]), json!({}), json!(true), json!(7), json!([[null]])])
                .unwrap()
        }
    }
}

/// Picks an index, weighted by the length of each value's JSON, so that each leaf is about as likely as any other.
fn weighted<'a>(rng: &mut Rng, values: impl Iterator<Item = &'a Value>) -> usize {
    let sizes: Vec<_> = values.map(|value| value.to_string().len()).collect();
    let mut left = rng.usize(..sizes.iter().sum::<usize>());
    sizes.iter().position(|size| left.checked_sub(*size).map(|rest| left = rest).is_none()).unwrap()
}
