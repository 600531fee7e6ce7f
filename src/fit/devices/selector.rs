//! Evaluates the CEL selectors of claims and classes, with the functions that Kubernetes adds to CEL.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, HashMap},
    sync::{Arc, LazyLock},
};

use cel::{
    Context, DeclarationError, Env, ExecutionError, IdedExpr, RuntimeOptions, Value,
    common::ast::{
        CallExpr, EntryExpr, Expr,
        operators::{ADD, INDEX},
    },
    extensions,
    extractors::This,
    objects::{Key, Opaque},
};

use crate::model::{Attribute, Device, Name, Quantity, shortened};

pub struct Selector(IdedExpr);

impl Selector {
    pub fn compile(text: &str) -> Result<Self, Name> {
        // Parsing and evaluation recurse once for each operator in a chain.
        if text.len() > MAX_BYTES
            || text.bytes().filter(|byte| b"+-*/%.[?<>=!".contains(byte)).count() > MAX_OPERATORS
        {
            return Err("it is too long".into());
        }
        let (environment, _) = LIBRARY.as_ref().map_err(|error| error.to_string())?;
        let mut tree = environment.parser().parse(text).map_err(|errors| {
            errors
                .errors
                .first()
                .map_or("it is not valid CEL".into(), |error| Name::from(shortened(&error.msg)))
        })?;
        rewrite(&mut tree);
        Ok(Self(tree))
    }

    pub fn matches(&self, driver: &str, device: &Device) -> Result<bool, Name> {
        let (_, functions) = LIBRARY.as_ref().map_err(|error| error.to_string())?;
        let mut scope = functions.new_inner_scope();
        scope.add_variable_from_value("device", as_value(driver, device));
        match scope.resolve(&self.0) {
            Ok(Value::Bool(matches)) => Ok(matches),
            Ok(_) => Err("its result is not true or false".into()),
            Err(ExecutionError::NoSuchKey(key)) => Err(format!("the device has no {key}").into()),
            Err(ExecutionError::UndeclaredReference(name)) => {
                Err(format!("plimsoll does not know {name}").into())
            }
            Err(error) => Err(shortened(&error.to_string()).into()),
        }
    }
}

/// Makes two changes. As in Kubernetes, `device.attributes["unknown.example.com"]` is an empty map, and so is the same of
/// `device.capacity`. And every value that could be larger than its parts has its size checked.
fn rewrite(tree: &mut IdedExpr) {
    let expr = &mut tree.expr;
    let is_field_of_device = |operand: &IdedExpr| matches!(&operand.expr, Expr::Select(select) if matches!(&select.operand.expr, Expr::Ident(name) if name == "device"));
    match expr {
        Expr::Call(call) => {
            if call.func_name == INDEX && call.args.first().is_some_and(is_field_of_device) {
                call.func_name = IN_DOMAIN.into();
            }
            call.target.as_deref_mut().into_iter().chain(&mut call.args).for_each(rewrite);
        }
        Expr::Comprehension(it) => {
            [&mut it.iter_range, &mut it.accu_init, &mut it.loop_cond, &mut it.loop_step, &mut it.result]
                .into_iter()
                .for_each(rewrite)
        }
        Expr::List(list) => list.elements.iter_mut().for_each(rewrite),
        Expr::Map(map) => {
            for entry in &mut map.entries {
                if let EntryExpr::MapEntry(entry) = &mut entry.expr {
                    [&mut entry.key, &mut entry.value].into_iter().for_each(rewrite);
                }
            }
        }
        Expr::Select(select) => rewrite(&mut select.operand),
        _ => {}
    }
    let may_grow = match &tree.expr {
        Expr::Call(call) => [ADD, "replace", "join", "format", "quote"].contains(&&*call.func_name),
        other => matches!(other, Expr::List(_) | Expr::Map(_)),
    };
    if may_grow {
        let args = vec![tree.clone()];
        tree.expr = Expr::Call(CallExpr { func_name: BOUNDED.into(), target: None, args });
    }
}

/// Counts bytes and elements. An optional counts as half of the limit, since it hides what it holds.
fn size(value: &Value) -> usize {
    1 + match value {
        Value::String(text) => text.len(),
        Value::Bytes(bytes) => bytes.len(),
        Value::List(list) => list.iter().map(size).sum(),
        Value::Map(map) => map.map.values().map(size).sum(),
        Value::Opaque(_) if Ordered::of(value).is_none() => MAX_VALUE_SIZE / 2,
        _ => 0,
    }
}

fn as_value(driver: &str, device: &Device) -> Value {
    fn by_domain<T>(driver: &str, named: &BTreeMap<Name, T>, value: impl Fn(&T) -> Value) -> Value {
        let mut domains = HashMap::<_, HashMap<_, _>>::new();
        for (name, it) in named {
            let (domain, name) = name.split_once('/').unwrap_or((driver, name));
            domains.entry(domain).or_default().insert(name, value(it));
        }
        domains.into()
    }
    let attribute = |attribute: &Attribute| match attribute {
        Attribute::Bool(value) => Value::Bool(*value),
        Attribute::Int(value) => Value::Int(*value),
        Attribute::String(text) => Value::from(&**text),
        Attribute::Version(text) => Ordered::version(text).map_or(Value::Null, Value::from),
    };
    let fields = [
        ("driver", driver.into()),
        ("attributes", by_domain(driver, &device.attributes, attribute)),
        ("capacity", by_domain(driver, &device.capacity, |it| Ordered::Quantity(it.value).into())),
        (
            "allowMultipleAllocations",
            Value::Bool(device.unjudged_field.as_deref() == Some("allowMultipleAllocations")),
        ),
    ];
    HashMap::from(fields).into()
}

/// The two types that Kubernetes adds.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Ordered {
    Quantity(Quantity),
    Version(semver::Version),
}

impl Ordered {
    fn quantity(text: &str) -> Option<Self> {
        text.parse().ok().map(Self::Quantity)
    }

    /// Build metadata plays no part in a comparison.
    fn version(text: &str) -> Option<Self> {
        Some(Self::Version(semver::Version { build: semver::BuildMetadata::EMPTY, ..text.parse().ok()? }))
    }

    fn of(value: &Value) -> Option<&Self> {
        if let Value::Opaque(opaque) = value { opaque.downcast_ref() } else { None }
    }

    fn compare(a: &Value, b: &Value) -> Option<Ordering> {
        match (Self::of(a)?, Self::of(b)?) {
            (Self::Quantity(a), Self::Quantity(b)) => Some(a.cmp(b)),
            (Self::Version(a), Self::Version(b)) => Some(a.cmp(b)),
            _ => None,
        }
    }
}

impl Opaque for Ordered {
    fn runtime_type_name(&self) -> &str {
        match self {
            Self::Quantity(_) => "kubernetes.Quantity",
            Self::Version(_) => "kubernetes.Semver",
        }
    }
}

impl From<Ordered> for Value {
    fn from(value: Ordered) -> Self {
        Self::Opaque(Arc::new(value))
    }
}

type Library = (Arc<Env>, Context<'static, 'static>);

static LIBRARY: LazyLock<Result<Library, DeclarationError>> = LazyLock::new(|| {
    let mut environment = Env::stdlib();
    for extension in
        [extensions::bindings, extensions::strings, extensions::sets, extensions::two_var_comprehensions]
    {
        environment.add_extension(extension)?;
    }
    environment.set_options(RuntimeOptions::default().with_max_iterations(MAX_ITERATIONS));
    let environment = Arc::new(environment);
    let mut functions = Context::with_env(environment.clone());
    let invalid = |function: &str| ExecutionError::function_error(function, "the argument is not valid");

    functions.add_function(IN_DOMAIN, move |domains: Value, domain: Arc<String>| match domains {
        Value::Map(domains) => Ok(domains
            .map
            .get(&Key::String(domain))
            .cloned()
            .unwrap_or_else(|| HashMap::<Key, Value>::new().into())),
        _ => Err(invalid("[]")),
    })?;
    functions.add_function(BOUNDED, |value: Value| match size(&value) {
        ..=MAX_VALUE_SIZE => Ok(value),
        _ => Err(ExecutionError::function_error(BOUNDED, "the selector builds too large a value")),
    })?;
    let parsers: [(_, _, fn(&str) -> _); 2] =
        [("quantity", "isQuantity", Ordered::quantity), ("semver", "isSemver", Ordered::version)];
    for (name, test, parse) in parsers {
        functions.add_function(name, move |text: Arc<String>| {
            parse(&text).map(Value::from).ok_or_else(|| invalid(name))
        })?;
        functions.add_function(test, move |text: Arc<String>| parse(&text).is_some())?;
    }
    type Outcome = fn(Ordering) -> Value;
    let comparisons: [(_, Outcome); 3] = [
        ("compareTo", |order| Value::Int(order as i64)),
        ("isGreaterThan", |order| Value::Bool(order.is_gt())),
        ("isLessThan", |order| Value::Bool(order.is_lt())),
    ];
    for (name, result) in comparisons {
        functions.add_function(name, move |This(a): This<Value>, b: Value| {
            Ordered::compare(&a, &b).map(result).ok_or_else(|| invalid(name))
        })?;
    }
    for (at, name) in ["major", "minor", "patch"].into_iter().enumerate() {
        functions.add_function(name, move |This(value): This<Value>| match Ordered::of(&value) {
            Some(Ordered::Version(it)) => {
                Ok(Value::Int([it.major, it.minor, it.patch][at].try_into().unwrap_or(i64::MAX)))
            }
            _ => Err(invalid(name)),
        })?;
    }
    functions.add_function("asInteger", move |This(value): This<Value>| match Ordered::of(&value) {
        Some(Ordered::Quantity(it)) if *it == Quantity::from_count(it.units()) => Ok(Value::Int(it.units())),
        _ => Err(invalid("asInteger")),
    })?;
    functions.add_function("isInteger", move |This(value): This<Value>| match Ordered::of(&value) {
        Some(Ordered::Quantity(it)) => Ok(*it == Quantity::from_count(it.units())),
        _ => Err(invalid("isInteger")),
    })?;
    functions.add_function("asApproximateFloat", move |This(value): This<Value>| {
        match Ordered::of(&value) {
            Some(Ordered::Quantity(it)) => Ok(it.millis() as f64 / 1000.0),
            _ => Err(invalid("asApproximateFloat")),
        }
    })?;
    Ok((environment, functions))
});

// No selector can name these functions itself.
const IN_DOMAIN: &str = "in domain";
const BOUNDED: &str = "check size";

// These bound the cost of a selector. The first is the API server's limit.
const MAX_BYTES: usize = 10 << 10;
const MAX_OPERATORS: usize = 200;
const MAX_VALUE_SIZE: usize = 4 << 10;
const MAX_ITERATIONS: u64 = 10_000;
