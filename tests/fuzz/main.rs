//! Feeds seeded, damaged input to every parser, and passes whatever a parser accepts to every decision. Nothing may
//! panic. Overflow checks are on, so an overflow panics too.

mod damage;
#[path = "../generators/sizing.rs"]
mod generator;
mod sizing;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    str::FromStr,
};

use fastrand::Rng;
use jiff::Timestamp;
use serde_json::{Value, json};

use plimsoll::internals::{
    Checkpoint, Cluster, DEFAULT_SETTINGS, Explanation, Forecast, Histories, Kind, KubeletPage, LimitPolicy,
    ListReader, ListenAddress, PlanReport, Pod, Quantity, Selector, Series, Settings, Sizer, Subject,
    Terminal, Unsaved, Usage, WebhookUrl, from_json, import, patch, replay, traces, validation, yaml,
};

const CLUSTER: &str = include_str!("cluster.yaml");
const SETTINGS: &str = "
nodes:
  priorities: {10: ['.*']}
  maxGpusTotal: {example.com/gpu: 9}
  clusterApi: {enabled: true}
updater:
  windows: [{days: [Thu], from: '00:00', to: '06:00'}]
  timeZone: Europe/London
";

/// Runs `case` once for each seed. `case` returns whether its input was accepted. Inputs must be both accepted and
/// rejected often enough, or little was tested.
fn try_seeds(usual_cases: u64, case: impl Fn(&mut Rng) -> bool) {
    let number = |name| std::env::var(name).ok().map(|it| it.parse::<u64>().unwrap());
    let (first, cases) =
        (number("PLIMSOLL_TEST_SEED").unwrap_or(0), number("PLIMSOLL_TEST_CASES").unwrap_or(usual_cases));
    let outcomes: Vec<_> = (first..first + cases)
        .map(|seed| (seed, catch_unwind(AssertUnwindSafe(|| case(&mut Rng::with_seed(seed)))).ok()))
        .collect();
    let with = |outcome| outcomes.iter().filter(move |it| it.1 == outcome).map(|(seed, _)| *seed);
    assert_eq!(with(None).take(20).collect::<Vec<_>>(), [0_u64; 0], "these seeds panic");
    let accepted = with(Some(true)).count() as u64;
    assert!((cases / 200..=cases - cases / 200).contains(&accepted), "{accepted} of {cases} were accepted");
}

fn objects() -> Vec<Value> {
    let Value::Array(mut objects) = yaml::documents(CLUSTER).unwrap().remove(0) else { panic!("not a list") };
    for object in objects.iter_mut().filter(|it| it["metadata"]["namespace"].is_null()) {
        let is_namespaced = kind_of(object).is_none_or(Kind::is_namespaced);
        object["metadata"]["namespace"] = if is_namespaced { "shop" } else { "" }.into();
    }
    objects
}

fn kind_of(object: &Value) -> Option<Kind> {
    let kind = Kind::named(object["apiVersion"].as_str()?, object["kind"].as_str()?)?;
    Some(if object["data"]["priorities"].is_string() { Kind::Priorities } else { kind })
}

/// Runs every decision on `objects`. Returns the plan, and whether every object could be decoded. `sound` holds the
/// undamaged objects, which give each object's kind.
fn decide(sound: &[Value], objects: &[Value], settings: &Settings) -> (String, bool) {
    let now: Timestamp = "2026-01-01T00:05:00Z".parse().unwrap();
    let (mut cluster, mut histories, mut usage) =
        (Cluster::new("plimsoll".into()), Histories::default(), Vec::new());
    let mut all_decoded = true;
    for (sound, json) in sound.iter().zip(objects.iter().map(Value::to_string)) {
        all_decoded &= match kind_of(sound) {
            Some(kind) => kind.decode(&json).map(|record| cluster.apply(kind, record)).is_ok(),
            None if sound["kind"] == "PodMetrics" => from_json(&json).map(|it| usage.push(it)).is_ok(),
            None => from_json::<Checkpoint>(&json)
                .is_ok_and(|it| histories.restore(&it, &settings.recommender, now).is_ok()),
        };
        if kind_of(sound) == Some(Kind::Vpa) {
            validation::validate(&json, Some(&sound.to_string()));
        }
    }
    histories.observe_kills(&cluster, settings, 0, now);
    histories.observe(&cluster, settings, &usage, now);
    cluster.vpas().for_each(|vpa| histories.expire(&cluster, settings, vpa, now));
    histories.expire_orphans(&cluster, settings, now);
    histories.unsaved(Unsaved::Samples).iter().for_each(|subject| drop(histories.checkpoint(subject, now)));
    let sizer = Sizer::new(&cluster, settings);
    for vpa in cluster.vpas() {
        sizer.with_status(vpa, histories.status(&cluster, settings, vpa, None, now), now);
    }
    for json in objects.iter().filter(|it| it["kind"] == "Pod").map(Value::to_string) {
        if let (Ok(pod), Ok(outline)) = (from_json::<Pod>(&json), from_json(&json))
            && let Ok(sized) = sizer.size(&pod)
        {
            patch::build(&pod, &outline, "web", &sized);
        }
    }
    let forecast = Forecast::new(&cluster, settings.clone().into(), &Default::default(), now);
    let mut plan = Terminal::FILE.show(
        &PlanReport::new(&forecast, Usage { samples: &[], histories: &Histories::default() }, true, |_| true)
            .document(),
    );
    let subjects = cluster.vpas().map(|it| Subject::Vpa(it.key.clone()));
    let subjects = subjects.chain(cluster.pods_needing_nodes().map(|it| Subject::Pod(it.key.clone())));
    for subject in subjects.chain(cluster.nodes().take(1).map(|it| Subject::Node(it.name.clone()))) {
        let evidence = subject.vpa(&cluster).map(|vpa| histories.evidence(&cluster, settings, vpa, now));
        plan += &Terminal::FILE
            .show(&Explanation::new(&forecast, &subject, &evidence.unwrap_or_default(), &[]).document());
    }
    assert!(!plan.contains(['\u{1b}', '\u{0}']), "a control character would reach the terminal");
    (plan, all_decoded)
}

/// `cluster.yaml` holds the state in its first format. This test converts the state to the current
/// format, and damages the records.
#[test]
fn stored_records() {
    let (mut sound, settings) = (objects(), Settings::parse(SETTINGS).unwrap());
    let mut cluster = Cluster::new("plimsoll".into());
    cluster.apply(Kind::ConfigMap, Kind::ConfigMap.decode(&sound[0].to_string()).unwrap());
    let text = cluster.state().encode().patch(&[])["data"]["records.jsonl"].take();
    let records: Vec<Value> = text.as_str().unwrap().lines().map(|line| line.parse().unwrap()).collect();
    assert!(records.len() >= 6 && cluster.stored().unreadable.is_empty(), "{text}");
    sound[0]["data"] = json!({});
    try_seeds(500, |rng| {
        let (mut objects, mut records, at) = (sound.clone(), records.clone(), rng.usize(..records.len()));
        damage::value(rng, &mut records[at]);
        objects[0]["data"]["records.jsonl"] =
            records.iter().map(|it| format!("{it}\n")).collect::<String>().into();
        decide(&sound, &objects, &settings);
        let mut cluster = Cluster::new("plimsoll".into());
        cluster.apply(Kind::ConfigMap, Kind::ConfigMap.decode(&objects[0].to_string()).unwrap());
        assert!(cluster.stored().unreadable.len() <= 1);
        cluster.stored().unreadable.is_empty()
    });
}

#[test]
fn objects_of_every_kind() {
    let (sound, settings) = (objects(), Settings::parse(SETTINGS).unwrap());
    let (plan, all_decoded) = decide(&sound, &sound, &settings);
    assert!(all_decoded && plan.contains("web-1-a") && plan.contains("db-1"), "{plan}");
    try_seeds(1500, |rng| {
        let mut objects = Value::from(sound.clone());
        (0..rng.u8(1..5)).for_each(|_| damage::value(rng, &mut objects));
        decide(&sound, objects.as_array().map_or(&[], Vec::as_slice), &settings).1
    });
}

#[test]
fn settings() {
    let (objects, mut sound) = (objects(), yaml::documents(DEFAULT_SETTINGS).unwrap().remove(0));
    for (section, keys) in yaml::documents(SETTINGS).unwrap()[0].as_object().unwrap() {
        keys.as_object().unwrap().iter().for_each(|(key, value)| sound[section][key] = value.clone());
    }
    try_seeds(1500, |rng| {
        let mut settings = sound.clone();
        damage::value(rng, &mut settings);
        let text = if rng.u8(..8) == 0 { damage::text(rng, SETTINGS) } else { settings.to_string() };
        Settings::parse(&text).map(|settings| decide(&objects, &objects, &settings)).is_ok()
    });
}

#[test]
fn yaml_and_its_encodings() {
    let sound = "a: &a [1, {b: 'c'}]\n---\nd: {<<: {e: *a}, f: !!str 2}\ng: |\n  h\n";
    try_seeds(3000, |rng| {
        let text = damage::text(rng, &sound.replace("*a", "1"));
        let wide = [0xfeff].into_iter().chain(text.encode_utf16()).flat_map(u16::to_le_bytes);
        let mut bytes: Vec<u8> = if rng.bool() { wide.collect() } else { text.into() };
        bytes.truncate(bytes.len().saturating_sub(rng.usize(..2)));
        yaml::decode_text(bytes).and_then(|text| yaml::documents(&text)).is_ok()
    });
}

#[test]
fn flags_of_upstream() {
    let sound = [
        "--recommendation-margin-fraction=0.2 --min-replicas 1 --pod-recommendation-min-cpu-millicores=25",
        "--cores-total=0:64 --memory-total=0:512 --gpu-total=nvidia:0:8 --expander=priority,random",
        "--storage=prometheus --prometheus-cadvisor-job-name='a b' --history-length=8d --max-total-unready-percentage=45",
        "--node-group-auto-discovery=clusterapi:namespace=a,clusterName=b --cloud-provider=clusterapi",
        "{kind: Deployment, spec: {template: {spec: {containers: [{image: vpa-updater:1, args: [--min-replicas=3]}]}}}}",
    ];
    try_seeds(1500, |rng| {
        let flags = rng.choice(sound).unwrap();
        let imported = import::read(&damage::text(rng, flags)).and_then(|it| import::Imported::new(&it));
        imported.map(|it| Settings::parse(&it.to_string()).expect("what is imported is valid")).is_ok()
    });
}

#[test]
fn lists_that_arrive_in_pieces() {
    let sound =
        r#"{"kind": "List", "items": [{"a": "]}\"", "b": [1]}, 17, null], "metadata": {"continue": "é"}}"#;
    try_seeds(5000, |rng| {
        let text = if rng.u8(..4) == 0 { sound.into() } else { damage::text(rng, sound) };
        let (mut reader, mut items) = (ListReader::default(), Vec::new());
        let mut take = |item: &str| items.push(item.to_owned());
        let fed =
            text.as_bytes().chunks(rng.usize(1..30)).try_for_each(|piece| reader.feed(piece, &mut take));
        let is_read = fed.and_then(|()| reader.finish(&mut take)).is_ok();
        match serde_json::from_str::<Value>(&text) {
            Ok(whole) if is_read => {
                let items: Vec<Value> = items.iter().map(|it| serde_json::from_str(it).unwrap()).collect();
                assert_eq!(&items, whole["items"].as_array().unwrap_or(&Vec::new()), "{text}");
            }
            _ => assert!(text != sound && (!is_read || text.contains("e400")), "{text}"),
        }
        is_read
    });
}

#[test]
fn pages_of_kubelets() {
    let series = |(_, name): &(_, &str)| {
        format!("{name}{{container=\"app\",id=\"/a\",namespace=\"shop\",pod=\"web-0\"}} 1e8 1767258000000\n")
    };
    let sound: String = Series::NAMES.iter().map(series).collect();
    let (mut cluster, settings) = (Cluster::new("plimsoll".into()), Settings::default());
    for object in objects() {
        kind_of(&object)
            .into_iter()
            .for_each(|kind| cluster.apply(kind, kind.decode(&object.to_string()).unwrap()));
    }
    let pod =
        cluster.pods().find(|pod| pod.node.is_some() && cluster.vpa_for(pod).is_some()).unwrap().clone();
    try_seeds(3000, |rng| {
        let (mut cluster, mut histories) = (cluster.clone(), Histories::default());
        let mut read = |now| {
            let mut page = KubeletPage::new(now);
            page.read(damage::text(rng, &sound).as_bytes()).unwrap();
            let mut readings = page.finish().unwrap_or_default();
            for reading in &mut readings {
                (reading.pod, reading.container, reading.at) =
                    (pod.key.clone(), pod.spec.running().next().unwrap().name.clone(), now);
            }
            let is_whole = readings.len() == 1;
            let observations = cluster.apply_readings(pod.node.as_ref().unwrap(), Ok(readings), now);
            histories.observe_signals(&cluster, &settings, &observations, now);
            is_whole
        };
        ["2026-01-01T09:00:00Z", "2026-01-01T09:00:01Z"].map(|now| read(now.parse().unwrap()))[1]
    });
}

#[test]
fn traces_and_their_replay() {
    let sound = [
        "timestamp,cpu_cores,memory_bytes\n0,0.5,1048576\n90000,2,9e9\n180000,0,0\n",
        "Time;CPU (cores);Memory MiB\n30/01/2026 10:00;0,5;1.024,5\n2 Feb 2026 1:00 PM;250m;3\n",
    ];
    let settings = Settings::parse("recommender: {model: adaptive}").unwrap();
    try_seeds(3000, |rng| {
        let sound = rng.choice(sound).unwrap();
        let score =
            |points: Vec<_>| replay::score(&points, &replay::recommendations(&points, &settings), &settings);
        traces::parse(&damage::text(rng, sound)).map(|trace| score(trace.points)).is_ok()
    });
}

#[test]
fn single_values() {
    fn try_damaged<T: FromStr>(sound: &str, check: fn(T)) {
        assert!(sound.parse::<T>().is_ok(), "{sound}");
        try_seeds(3000, |rng| damage::text(rng, sound).parse().map(check).is_ok());
    }
    try_damaged("1.5Gi", |it: Quantity| {
        assert!(it.exact().parse() == Ok(it) && it.to_string().parse::<Quantity>().is_ok())
    });
    try_damaged("a=b,c!=d,e in (f,g),!h", |it: Selector| _ = it.matches(&Default::default()));
    try_damaged::<LimitPolicy>("cap=8Gi", drop);
    try_damaged::<ListenAddress>("127.0.0.1:8080", drop);
    try_damaged::<WebhookUrl>("https://[::1]:8443", drop);
}
