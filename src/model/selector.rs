//! Label selectors, in their structured form and as text.

use std::{fmt, str::FromStr};

use serde::Deserialize;

use super::{Labels, Name, joined};

/// Matches a set of labels that satisfies all of its expressions. An empty selector matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(from = "WireSelector")]
pub struct Selector(Vec<Expression>);

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|rule| rule.matches(labels.get(&rule.key)))
    }

    pub fn matches_without(&self, labels: &Labels, key: &str) -> bool {
        self.0.iter().all(|rule| rule.matches(labels.get(&rule.key).filter(|_| *rule.key != *key)))
    }

    pub fn names(&self, key: &str) -> bool {
        self.0.iter().any(|rule| *rule.key == *key)
    }

    /// Whether the API server would accept every expression.
    pub fn is_valid(&self) -> bool {
        self.0.iter().all(|rule| {
            let operators = if rule.values.is_empty() { ["Exists", "DoesNotExist"] } else { ["In", "NotIn"] };
            !rule.key.is_empty() && operators.contains(&&*rule.operator)
        })
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The label keys that a matching object must have, each with its allowed values.
    pub fn required_labels(&self) -> impl Iterator<Item = (&Name, &[Name])> {
        self.0.iter().filter(|rule| &*rule.operator == "In").map(|rule| (&rule.key, &rule.values[..]))
    }

    /// Adds an expression `key operator (value)` for each of `keys` that `labels` has, as `matchLabelKeys` does.
    pub(super) fn narrowed(mut self, operator: &str, keys: &[Name], labels: &Labels) -> Self {
        for (key, value) in labels.iter().filter(|(key, _)| keys.contains(key)) {
            self.0.push(Expression {
                key: key.clone(),
                operator: operator.into(),
                values: vec![value.clone()],
            });
        }
        self
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireSelector {
    match_labels: Labels,
    match_expressions: Vec<Expression>,
}

impl From<WireSelector> for Selector {
    fn from(WireSelector { match_labels, match_expressions }: WireSelector) -> Self {
        let equalities =
            match_labels.iter().map(|(key, value)| Expression::among(key, std::slice::from_ref(value)));
        Self(equalities.chain(match_expressions).collect())
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&joined(&self.0, ", "))
    }
}

/// Parses the syntax of kubectl's `-l`: `app=web,tier in (a, b),!canary`.
impl FromStr for Selector {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let mut is_in_list = false;
        let terms = text.split(|character| {
            is_in_list = (is_in_list || character == '(') && character != ')';
            character == ',' && !is_in_list
        });
        terms.map(|term| Expression::parse(term.trim()).ok_or(())).collect::<Result<_, _>>().map(Self)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub(super) struct Expression {
    pub key: Name,
    pub operator: Name,
    pub values: Vec<Name>,
}

impl Expression {
    pub fn among(key: &Name, values: &[Name]) -> Self {
        Self { key: key.clone(), operator: "In".into(), values: values.to_vec() }
    }

    fn parse(term: &str) -> Option<Self> {
        let (key, operator, values) = if let Some((head, list)) = term.split_once('(') {
            let (key, operator) = match head.split_whitespace().collect::<Vec<_>>()[..] {
                [key, "in"] => (key, "In"),
                [key, "notin"] => (key, "NotIn"),
                _ => return None,
            };
            (key, operator, list.strip_suffix(')')?.split(',').collect())
        } else if let Some((key, value)) = term.split_once("!=") {
            (key, "NotIn", vec![value])
        } else if let Some((key, value)) = term.split_once('=') {
            (key, "In", vec![value.trim_start_matches('=')])
        } else {
            term.strip_prefix('!').map_or((term, "Exists", vec![]), |key| (key, "DoesNotExist", vec![]))
        };
        let values = values.into_iter().map(|value| value.trim().into()).collect();
        (!key.is_empty()).then(|| Self { key: key.trim().into(), operator: operator.into(), values })
    }

    pub fn matches(&self, value: Option<&str>) -> bool {
        let listed = || value.is_some_and(|value| self.values.iter().any(|listed| &**listed == value));
        match (&*self.operator, value, &self.values[..]) {
            ("In", ..) => listed(),
            ("NotIn", ..) => !listed(),
            ("Exists", ..) => value.is_some(),
            ("DoesNotExist", ..) => value.is_none(),
            (operator, Some(value), [bound]) => compares(operator, value, bound),
            _ => false,
        }
    }
}

impl fmt::Display for Expression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let ("In", [value]) = (&*self.operator, &self.values[..]) {
            return write!(f, "{}={value}", self.key);
        }
        write!(f, "{} {}", self.key, self.operator)?;
        if self.values.is_empty() { Ok(()) } else { write!(f, " ({})", joined(&self.values, ", ")) }
    }
}

/// Evaluates the operators `Gt` and `Lt`, which are false unless both sides are integers.
pub(super) fn compares(operator: &str, value: &str, bound: &str) -> bool {
    match (operator, value.parse::<i64>(), bound.parse::<i64>()) {
        ("Gt", Ok(value), Ok(bound)) => value > bound,
        ("Lt", Ok(value), Ok(bound)) => value < bound,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_read_as_kubectl_reads_it() {
        let labels = Labels::from_iter([("app", "web"), ("tier", "b")]);
        let matches = |text: &str| text.parse::<Selector>().map(|selector| selector.matches(&labels));
        assert_eq!(matches("app==web, tier in (a, b),!canary,tier,zone!=c,app notin (db)"), Ok(true));
        assert_eq!(matches("app=web,tier in (a)"), Ok(false));
        for nonsense in ["", "app=web,", "tier among (a)", "tier in (a"] {
            assert_eq!(matches(nonsense), Err(()), "{nonsense}");
        }
    }
}
