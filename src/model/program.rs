//! What a container's command, arguments and variables say about the memory that its process will take.
//!
//! Usage samples cannot show this. A runtime may stay far below its maximum heap for weeks, and then fill it.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::Value;

use super::{Name, PerResource, Resource};

/// How a container's process sizes itself, as far as the pod's spec shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Program {
    pub heap: Option<Heap>,
    /// For each resource, whether the process reads its limit once at start-up and sizes itself from that value.
    pub reads_limit: PerResource<bool>,
}

/// The maximum heap that the pod's spec declares.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Heap {
    Bytes(i64),
    /// The value comes from a ConfigMap, a Secret or a shell expression.
    Unknown,
}

impl Heap {
    /// The least memory limit that holds this heap and the rest of the process: stacks, code and buffers.
    pub fn least_limit(self) -> i64 {
        match self {
            Self::Bytes(heap) => heap.saturating_add((heap / 4).max(128 * MIB)),
            Self::Unknown => i64::MAX,
        }
    }
}

/// An entry of a container's `env`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Variable {
    name: String,
    /// Not a `String`, so that an unquoted number in a manifest is accepted too.
    value: Value,
    value_from: Option<VariableSource>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VariableSource {
    resource_field_ref: Option<ResourceFieldRef>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ResourceFieldRef {
    pub container_name: Name,
    resource: String,
}

impl ResourceFieldRef {
    /// The resource whose limit the process depends on. A reference to the memory request counts too, because a
    /// heap that is sized from the request needs the limit to stay above that request.
    pub fn limit_read(&self) -> Option<Resource> {
        match &*self.resource {
            "limits.cpu" => Some(Resource::Cpu),
            "limits.memory" | "requests.memory" => Some(Resource::Memory),
            _ => None,
        }
    }
}

impl Variable {
    pub fn resource_field_ref(&self) -> Option<&ResourceFieldRef> {
        self.value_from.as_ref()?.resource_field_ref.as_ref()
    }

    fn text(&self) -> Option<String> {
        self.value_from.is_none().then(|| text_of(&self.value))
    }
}

impl Program {
    /// `command_line` is the container's `command` followed by its `args`.
    pub(super) fn read(command_line: &[Value], variables: &[Variable]) -> Self {
        let values = variables.iter().map(|variable| (&*variable.name, variable.text())).collect();
        let command_line: Vec<String> = command_line.iter().map(text_of).collect();
        let assigned = command_line.iter().flat_map(|text| text.split_whitespace());
        let assigned = assigned.filter_map(|word| Some(word.split_once('=')?.0)).collect();
        let mut scan = Scan { values: &values, assigned: &assigned, found: Declarations::default() };
        scan.read_words(command_line.iter().flat_map(|text| words(text)));
        scan.found.has_runtime |= command_line
            .iter()
            .flat_map(|text| words(text))
            .any(|word| matches!(word.rsplit('/').next(), Some("java" | "dotnet")));
        for variable in variables.iter().filter(|variable| variable.resource_field_ref().is_none()) {
            scan.read_variable(&variable.name);
        }

        let uses_unknown_variable = || {
            let mut names = command_line
                .iter()
                .flat_map(|text| words(text))
                .filter_map(|word| variable_reference(word).map(|(name, _)| name));
            names.any(|name| values.get(name).is_some_and(Option::is_none))
        };
        if scan.found.has_runtime && uses_unknown_variable() {
            scan.found.heap = Some(Heap::Unknown);
        }

        let Declarations { heap, has_maximum, non_heap, has_percentage, has_runtime } = scan.found;
        // Without a maximum, the JVM takes 25% of the limit for its heap, and .NET takes 75%. A percentage counts
        // even if a maximum is declared too, because the maximum may be for another process.
        let takes_share_of_limit = has_percentage || (has_runtime && !has_maximum);
        let heap = heap.map(|heap| match heap {
            Heap::Bytes(bytes) => Heap::Bytes(non_heap.into_values().fold(bytes, i64::saturating_add)),
            Heap::Unknown => Heap::Unknown,
        });
        Self { heap, reads_limit: PerResource { cpu: false, memory: takes_share_of_limit } }
    }
}

struct Scan<'a> {
    /// The value of each variable, or `None` if the value comes from outside the spec.
    values: &'a BTreeMap<&'a str, Option<String>>,
    /// The variables that the command line assigns, as in `H=3g; java -Xmx$H`. Their values in `env` may not apply.
    assigned: &'a BTreeSet<&'a str>,
    found: Declarations,
}

#[derive(Default)]
struct Declarations {
    /// The largest heap that is declared. Which declaration takes effect depends on the image's scripts.
    heap: Option<Heap>,
    /// Whether a maximum heap is declared for a JVM or for .NET.
    has_maximum: bool,
    /// By option, the declared memory that comes on top of the heap.
    non_heap: BTreeMap<String, i64>,
    /// Whether an option sets the heap as a share of the memory limit.
    has_percentage: bool,
    /// Whether the container runs a JVM or .NET.
    has_runtime: bool,
}

/// How a number without a suffix is read.
#[derive(Clone, Copy)]
enum Unit {
    Bytes,
    Mebibytes,
    HexBytes,
}

impl Scan<'_> {
    fn read_variable(&mut self, name: &str) {
        let upper = name.to_ascii_uppercase();
        let has_any = |parts: &[&str]| upper.split('_').any(|part| parts.contains(&part));
        let holds_options = has_any(&["OPTS", "OPTIONS", "ARGS", "FLAGS", "PARAMS", "MEM", "MEMORY"]);
        let is_for_java =
            (holds_options && has_any(&["JAVA", "JVM", "CATALINA"])) || upper.starts_with("BPL_JVM_");
        self.found.has_runtime |=
            is_for_java || upper.starts_with("DOTNET_") || upper.starts_with("ASPNETCORE_");
        match self.values.get(name).and_then(Option::as_ref) {
            Some(value) => self.read_words(std::iter::once(name).chain(words(value))),
            None if is_for_java || upper == "NODE_OPTIONS" || (holds_options && upper.contains("HEAP")) => {
                self.found.heap = Some(Heap::Unknown);
            }
            None => self.read_option(name, "$"),
        }
    }

    /// An option's value is always the next word, because [`words`] also splits at `=`.
    fn read_words<'w>(&mut self, words: impl Iterator<Item = &'w str>) {
        let mut words = words.peekable();
        while let Some(word) = words.next() {
            match word.split_once("-Xm").and_then(|(_, rest)| rest.split_at_checked(1)) {
                Some(("x", size)) => self.note_maximum(size, Unit::Bytes),
                Some(("s", size)) => self.note_heap(size, Unit::Bytes),
                _ => self.read_option(word, words.peek().copied().unwrap_or_default()),
            }
        }
    }

    fn read_option(&mut self, word: &str, value: &str) {
        let prefixes = ["-XX:", "--", "DOTNET_", "COMPlus_"];
        let option =
            prefixes.iter().find_map(|prefix| word.split_once(prefix)).map_or(word, |(_, rest)| rest);
        match option {
            "MaxHeapSize" | "MaxRAM" => self.note_maximum(value, Unit::Bytes),
            "InitialHeapSize" => self.note_heap(value, Unit::Bytes),
            "GOMEMLIMIT" if value != "off" => self.note_heap(value, Unit::Bytes),
            "max-old-space-size" | "max_old_space_size" | "max-heap-size" | "max_heap_size" => {
                self.note_heap(value, Unit::Mebibytes);
            }
            "GCHeapHardLimit" | "GCHeapHardLimitSOH" => self.note_maximum(value, Unit::HexBytes),
            "GCHeapHardLimitLOH" | "GCHeapHardLimitPOH" => self.note_non_heap(option, value, Unit::HexBytes),
            "MaxDirectMemorySize" | "MaxMetaspaceSize" | "ReservedCodeCacheSize" => {
                self.note_non_heap(option, value, Unit::Bytes);
            }
            "MaxRAMPercentage"
            | "MaxRAMFraction"
            | "InitialRAMPercentage"
            | "MinRAMPercentage"
            | "GCHeapHardLimitPercent"
            | "GCHeapHardLimitSOHPercent"
            | "max-old-space-size-percentage"
            | "AUTOMEMLIMIT" => self.found.has_percentage = true,
            _ if is_heap_size_variable(option) => self.note_maximum(value, Unit::Mebibytes),
            _ => {}
        }
    }

    fn note_maximum(&mut self, text: &str, unit: Unit) {
        self.note_heap(text, unit);
        self.found.has_maximum |= self.size(text, unit).is_some();
    }

    fn note_heap(&mut self, text: &str, unit: Unit) {
        self.found.heap = self.found.heap.max(Some(self.size(text, unit).map_or(Heap::Unknown, Heap::Bytes)));
    }

    fn note_non_heap(&mut self, option: &str, text: &str, unit: Unit) {
        match self.size(text, unit) {
            Some(bytes) => drop(self.found.non_heap.insert(option.into(), bytes)),
            None => self.found.heap = Some(Heap::Unknown),
        }
    }

    /// Reads `3g`, `1800MiB`, or a reference to a variable such as `$(HEAP)m`, `${HEAP}` or `$HEAP`.
    fn size(&self, text: &str, unit: Unit) -> Option<i64> {
        let Some((name, suffix)) = variable_reference(text) else { return parse_size(text, unit) };
        let value = self.values.get(name)?.as_ref().filter(|value| value.len() <= LONGEST_SIZE)?;
        parse_size(&format!("{}{suffix}", value.trim()), unit).filter(|_| !self.assigned.contains(name))
    }
}

/// The name of the variable that a word begins with, and the text after it.
fn variable_reference(word: &str) -> Option<(&str, &str)> {
    let rest = word.strip_prefix('$')?;
    rest.strip_prefix(['(', '{']).map_or(Some((rest, "")), |inner| inner.split_once([')', '}']))
}

/// The variables that images turn into `-Xmx`, such as `MAX_HEAP_SIZE`, `SOLR_HEAP` and `HADOOP_HEAPSIZE`.
fn is_heap_size_variable(name: &str) -> bool {
    let endings = [
        "_HEAP",
        "HEAP_SIZE",
        "HEAPSIZE",
        "HEAP_MAX",
        "heap_max__size",
        "XMX",
        "MAXIMUM_MEMORY",
        "MAX_MEMORY",
        "DAEMON_MEMORY",
    ];
    !name.starts_with('$') && endings.iter().any(|ending| name.ends_with(ending))
}

fn parse_size(text: &str, unit: Unit) -> Option<i64> {
    if let Unit::HexBytes = unit {
        let digits = text.trim_start_matches("0x").trim_start_matches("0X");
        return i64::from_str_radix(digits, 16).ok().filter(|bytes| *bytes > 0);
    }
    let (number, suffix) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let factor = match &*suffix.to_ascii_lowercase() {
        "" if matches!(unit, Unit::Mebibytes) => MIB,
        "" | "b" => 1,
        "k" | "kb" | "ki" | "kib" => 1 << 10,
        "m" | "mb" | "mi" | "mib" => MIB,
        "g" | "gb" | "gi" | "gib" => 1 << 30,
        "t" | "tb" | "ti" | "tib" => 1 << 40,
        _ => return None,
    };
    Some((number.parse::<f64>().ok()? * factor as f64) as i64).filter(|bytes| *bytes > 0)
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    let separates = |character: char| character.is_whitespace() || "=\"',;\\[]".contains(character);
    text.split(separates).filter(|word| !word.is_empty())
}

fn text_of(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

const MIB: i64 = 1 << 20;
/// A longer value cannot be a size, and parsing it at each reference would take quadratic time.
const LONGEST_SIZE: usize = 32;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{api::yaml, model::Pod};

    /// `fields` is YAML for a container.
    fn program(fields: &str) -> Program {
        let pod =
            yaml::documents(&format!("spec: {{containers: [{{name: app, {fields}}}]}}")).unwrap().remove(0);
        serde_json::from_str::<Pod>(&pod.to_string()).unwrap().spec.containers[0].program
    }

    fn variable(name: &str, value: &str) -> String {
        format!("env: [{{name: {name}, value: '{value}'}}]")
    }

    #[test]
    fn a_declared_heap_is_found_in_commands_arguments_and_variables() {
        for (fields, mebibytes) in [
            ("command: [java, -Xmx3g, -jar, app.jar]".into(), 3072),
            ("args: ['-XX:MaxHeapSize=2147483648']".into(), 2048),
            ("command: [sh, -c, 'exec java -Xms1G \"-Xmx1536M\" -jar app.jar']".into(), 1536),
            ("args: ['--jvm-options=-Xmx1g,-Xmx512m']".into(), 1024),
            ("args: [-J-Xmx524288k]".into(), 512),
            (variable("JAVA_TOOL_OPTIONS", "-Xmx1g -XX:MaxDirectMemorySize=512m"), 1536),
            (variable("KAFKA_HEAP_OPTS", "-Xmx3G"), 3072),
            (variable("JVM_MAXIMUM_MEMORY", "3g"), 3072),
            (variable("MAX_HEAP_SIZE", "4G"), 4096),
            ("env: [{name: HADOOP_HEAPSIZE, value: 1000}]".into(), 1000),
            (format!("args: ['-Xmx$(SIZE)m'], {}", variable("SIZE", "700")), 700),
            (format!("args: ['java -Xmx${{SIZE}} -Xms$SIZE'], {}", variable("SIZE", "2g")), 2048),
            (variable("GOMEMLIMIT", "1800MiB"), 1800),
            ("args: ['GOMEMLIMIT=1073741824 ./app']".into(), 1024),
            (variable("NODE_OPTIONS", "--max-old-space-size=4096"), 4096),
            ("command: [node, --max_old_space_size, 2048]".into(), 2048),
            (variable("DOTNET_GCHeapHardLimit", "0x20000000"), 512),
            (variable("COMPlus_GCHeapHardLimit", "C800000"), 200),
        ] {
            let expected = Program { heap: Some(Heap::Bytes(mebibytes * MIB)), ..Program::default() };
            assert_eq!(program(&fields), expected, "{fields}");
        }
    }

    #[test]
    fn a_heap_whose_value_is_not_in_the_spec_is_unknown() {
        let from_config_map =
            |name| format!("env: [{{name: {name}, valueFrom: {{configMapKeyRef: {{key: k}}}}}}]");
        let computed = [
            "args: ['java -Xmx$((MEMORY / 2))m']".to_owned(),
            format!("args: ['H=3g; java -Xmx$H'], {}", variable("H", "256m")),
            format!("args: [java, -Xmx256m, '$(EXTRA)'], {}", from_config_map("EXTRA")),
        ];
        let names = ["JAVA_OPTS", "JVM_ARGS", "JAVA_OPTS_APPEND", "GOMEMLIMIT", "NODE_OPTIONS"];
        for fields in names.map(from_config_map).iter().chain(&computed) {
            assert_eq!(program(fields).heap, Some(Heap::Unknown), "{fields}");
        }
    }

    #[test]
    fn a_process_that_sizes_itself_from_a_limit_is_recognised() {
        let reference = |field| {
            format!("env: [{{name: GOMEMLIMIT, valueFrom: {{resourceFieldRef: {{resource: {field}}}}}}}]")
        };
        let memory = PerResource { cpu: false, memory: true };
        for fields in [
            variable("JAVA_OPTS", "-XX:MaxRAMPercentage=75.0"),
            variable("DOTNET_GCHeapHardLimitPercent", "0x4B"),
            "command: [/opt/jdk/bin/java, -jar, app.jar]".into(),
            reference("limits.memory"),
        ] {
            assert_eq!(program(&fields), Program { heap: None, reads_limit: memory }, "{fields}");
        }
        assert_eq!(program(&reference("limits.cpu")).reads_limit, PerResource { cpu: true, memory: false });
        for fields in [
            "command: [java, -Xms1g]".into(),
            variable("JAVA_MAX_MEM_RATIO", "80"),
            variable("JAVA_OPTS", "-XX:MaxRAMPercentage=75 -Xmx64m"),
            format!("command: [java], {}", variable("NODE_OPTIONS", "--max-old-space-size=256")),
        ] {
            assert_eq!(program(&fields).reads_limit, memory, "{fields}");
        }
    }

    #[test]
    fn unrelated_options_and_variables_declare_no_heap() {
        for fields in [
            variable("GOMEMLIMIT", "off"),
            variable("HEAP_DUMP_PATH", "/tmp"),
            variable("LANGUAGE", "java"),
            variable("JAVA_SERVICE_URL", "http://java"),
            "args: [--namespace=shop, -Xmn1g, -Xmé]".into(),
        ] {
            assert_eq!(program(&fields), Program::default(), "{fields}");
        }
    }
}
