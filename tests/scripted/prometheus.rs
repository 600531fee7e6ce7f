use std::sync::Arc;

use parking_lot::Mutex;
use plimsoll::internals::*;

use crate::server::serve;

#[tokio::test(flavor = "multi_thread")]
async fn a_query_that_times_out_is_cut_twice_and_then_given_up() {
    for (fast_below, expected) in [(600, Ok(())), (100, Err("too slow".to_owned()))] {
        let asked = Arc::new(Mutex::new(Vec::new()));
        let log = asked.clone();
        let url = serve(move |call| {
            let number = |key| call.split(' ').find_map(|it| it.strip_prefix(key)?.parse::<i64>().ok());
            let steps =
                number("step=").map(|step| (number("end=").unwrap() - number("start=").unwrap()) / step + 1);
            log.lock().extend(steps);
            match steps {
                Some(steps) if steps < fast_below => (200, r#"{"data": {"result": []}}"#.into()),
                _ => (503, r#"{"errorType": "timeout", "error": "too slow"}"#.into()),
            }
        })
        .await;
        let settings = Settings::parse(&format!("recommender: {{prometheus: {{url: '{url}'}}}}")).unwrap();
        let target = Owner { kind: OwnerKind::Deployment, key: Key::new("shop", "web") };
        let pod_names = WorkloadPodNames::of(&Cluster::new("plimsoll".into()), &target);
        let mut queries = WorkloadQueries::open(
            &settings.recommender.prometheus,
            pod_names,
            "2026-01-01T00:00:00Z".parse().unwrap(),
        )
        .await
        .unwrap();
        let read = queries.read("app", Resource::Cpu, &(0..2001 * 300), |_| {}).await;
        assert_eq!(read.map_err(|error| error.to_string()), expected);
        let sizes = if expected.is_ok() { &[2000, 500, 500, 500, 500][..] } else { &[2000, 500, 125] };
        assert_eq!(*asked.lock(), sizes);
    }
}
