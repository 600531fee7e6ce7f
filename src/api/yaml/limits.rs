//! Refuses YAML that would take minutes or gigabytes to read: countless values, deep nesting, and
//! aliases that multiply.

use std::{cell::Cell, fmt};

use serde::de::{self, DeserializeSeed};
use serde_saphyr::budget::{Budget, BudgetBreach, EnforcingPolicy, check_yaml_budget};

/// A decoded value takes a hundred times the memory of its shortest text, and a map several hundred.
pub fn check_size(text: &str) -> Result<(), String> {
    let pairs = text.as_bytes().windows(2);
    let cost = pairs.map(|pair| match pair {
        [b'{' | b'[', _] | [b':', b'\n' | b'\r'] | [b'-' | b'?', b' '] => BYTES_PER_COLLECTION,
        [b',' | b'\n' | b'\r', _] | [b':', b' '] => BYTES_PER_VALUE,
        _ => BYTES_PER_BYTE,
    });
    match cost.sum::<u64>() {
        ..=MOST_MEMORY => Ok(()),
        bytes => Err(format!(
            "decoding it would take about {:.1} GiB of memory, and the limit is {} GiB. Split it, or \
             dump it with `-o json`, whose lists `plan` and `explain` read one item at a time",
            bytes as f64 / f64::from(1 << 30),
            MOST_MEMORY >> 30
        )),
    }
}

pub fn check(text: &str) -> Result<(), String> {
    if nests_too_deep(text) {
        return Err(format!("it nests more than {DEEPEST} deep"));
    }
    if text.contains('&') && text.contains('*') {
        let left = Left {
            text: Cell::new(text.len().saturating_mul(4).max(LEAST_EXPANSION) as i64),
            memory: Cell::new(MOST_MEMORY as i64),
        };
        let _ = serde_yaml::Deserializer::from_str(text).try_for_each(|it| Count(&left).deserialize(it));
        if left.text.get() < 0 {
            return Err("its aliases would make it more than four times as large, and over 16 MiB".into());
        } else if left.memory.get() < 0 {
            return Err(format!(
                "with its aliases, decoding it would take over {} GiB of memory",
                MOST_MEMORY >> 30
            ));
        }
    }
    Ok(())
}

/// serde_yaml has this limit too, but spends quadratic time on brackets before it applies it. Those
/// in strings are counted here as well, so a second parser confirms.
fn nests_too_deep(text: &str) -> bool {
    let mut depths = text.bytes().scan(0_usize, |depth, byte| {
        *depth = depth
            .saturating_add_signed(isize::from(b"[{".contains(&byte)) - isize::from(b"]}".contains(&byte)));
        Some(*depth)
    });
    depths.any(|depth| depth > DEEPEST) && {
        let mut budget = Budget::default();
        (budget.max_depth, budget.flow_nesting_limit) = (DEEPEST, DEEPEST);
        match check_yaml_budget(text, budget, EnforcingPolicy::PerDocument) {
            Ok(report) => matches!(report.breached, Some(BudgetBreach::Depth { .. })),
            Err(error) => error.to_string().contains("recursion"),
        }
    }
}

/// Walks a document with its aliases expanded, until the bytes that are left run out.
#[derive(Clone, Copy)]
struct Count<'a>(&'a Left);

struct Left {
    text: Cell<i64>,
    memory: Cell<i64>,
}

impl Count<'_> {
    fn spend<E: de::Error>(self, text: usize, memory: u64) -> Result<(), E> {
        self.0.text.update(|left| left - text as i64);
        self.0.memory.update(|left| left - memory as i64);
        if self.0.text.get().min(self.0.memory.get()) < 0 { Err(E::custom("too large")) } else { Ok(()) }
    }
}

impl<'de> DeserializeSeed<'de> for Count<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        self.spend(4, BYTES_PER_VALUE)?;
        deserializer.deserialize_any(self)
    }
}

macro_rules! scalars {
    ($($visit:ident($($kind:ty)?)),*) => {
        $(fn $visit<E>(self $(, _: $kind)?) -> Result<(), E> { Ok(()) })*
    };
}

impl<'de> de::Visitor<'de> for Count<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    scalars!(visit_unit(), visit_none(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.spend(text.len(), text.len() as u64 * BYTES_PER_BYTE)
    }

    fn visit_seq<S: de::SeqAccess<'de>>(self, mut items: S) -> Result<(), S::Error> {
        self.spend(0, BYTES_PER_COLLECTION - BYTES_PER_VALUE)?;
        while items.next_element_seed(self)?.is_some() {}
        Ok(())
    }

    fn visit_map<M: de::MapAccess<'de>>(self, mut map: M) -> Result<(), M::Error> {
        self.spend(0, BYTES_PER_COLLECTION - BYTES_PER_VALUE)?;
        while map.next_entry_seed(self, self)?.is_some() {}
        Ok(())
    }

    /// A value with a tag.
    fn visit_enum<A: de::EnumAccess<'de>>(self, tagged: A) -> Result<(), A::Error> {
        de::VariantAccess::newtype_variant_seed(tagged.variant_seed(self)?.1, self)
    }
}

const MOST_MEMORY: u64 = 1 << 30;
const BYTES_PER_COLLECTION: u64 = 700;
const BYTES_PER_VALUE: u64 = 200;
const BYTES_PER_BYTE: u64 = 3;
const DEEPEST: usize = 128;
const LEAST_EXPANSION: usize = 16 << 20;

#[cfg(test)]
mod tests {
    use super::check;

    #[test]
    fn refuses_depth_and_expansion_but_not_brackets_in_strings() {
        assert!(check(&"{a: ".repeat(100_000)).unwrap_err().contains("128 deep"));
        let wide = format!("a: &a !t [{}]\nb: [{}]", "x".repeat(50_000), "*a,".repeat(500));
        assert!(check(&wide).unwrap_err().contains("aliases"));
        let many = format!("a: &a [{}]\nb: [{}]", "{},".repeat(2000), "*a,".repeat(1000));
        assert!(check(&many).unwrap_err().contains("over 1 GiB of memory"));
        assert_eq!(check(&format!("a: &a 1\nb: *a\nc:\n{}", "- 'x['\n".repeat(500))), Ok(()));
    }
}
