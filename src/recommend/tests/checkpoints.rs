use super::*;

#[test]
fn an_open_memory_peak_survives_restarts_and_counts_once() {
    let (mut steady, mut restarted) = (Rig::new(), Rig::new());
    for memory in ["1Gi", "3Gi", "2Gi"] {
        steady.run(30, "500m", memory);
        restarted.run(30, "500m", memory);
        restarted.restart();
        assert_eq!(restarted.status().recommendation, steady.status().recommendation);
    }
    assert_eq!(restarted.checkpoint().status.memory_histogram, steady.checkpoint().status.memory_histogram);
}

#[test]
fn a_checkpoint_found_late_is_added_to_the_history_only_once() {
    let mut rig = Rig::new();
    rig.run(100, "2", "4Gi");
    let old = rig.checkpoint();
    rig.histories = Histories::default();
    rig.run(5, "500m", "500Mi");
    for _ in 0..2 {
        rig.restore(&old).unwrap();
        assert_eq!(rig.checkpoint().status.total_samples_count, 105);
        assert_eq!(rig.range(Resource::Cpu)[1], "2406m");
    }
}

#[test]
fn a_corrupt_checkpoint_is_refused() {
    let mut rig = Rig::new();
    rig.run(5, "500m", "1Gi");
    let damages: [fn(&mut CheckpointStatus); 5] = [
        |status| status.version = "v2".into(),
        |status| status.cpu_histogram.total_weight = -1.0,
        |status| status.memory_histogram.bucket_weights = [(176, 1)].into(),
        |status| status.cpu_histogram.reference_timestamp = Some(Timestamp::MAX),
        |status| status.last_sample_start = Some(Timestamp::MAX),
    ];
    for damage in damages {
        let mut checkpoint = rig.checkpoint();
        damage(&mut checkpoint.status);
        assert!(rig.restore(&checkpoint).is_err(), "{checkpoint:?}");
    }
}

#[test]
fn history_is_dropped_eight_days_after_its_vpa_and_not_before() {
    let mut rig = Rig::new();
    rig.run(5, "500m", "1Gi");
    let history_id = rig.checkpoint().history_id;
    rig.world.cluster.remove(Kind::Vpa, &history_id.vpa);
    rig.run(8 * 1440 - 1, "500m", "1Gi");
    assert!(rig.histories.holds(&history_id));
    rig.run(1, "500m", "1Gi");
    assert!(!rig.histories.holds(&history_id));
}

#[test]
fn a_sampled_peak_survives_loading_a_longer_checkpoint_from_upstream() {
    let mut rig = Rig::new();
    rig.run(3 * 1440, "500m", "100Mi");
    let from_upstream = Checkpoint { open_windows: None, profile: None, ..rig.checkpoint() };
    rig.histories = Histories::default();
    rig.sample_at(rig.world.now, "500m", "3Gi");
    rig.restore(&from_upstream).unwrap();
    assert_eq!(rig.range(Resource::Memory)[1], "3861631195");
    assert_eq!(rig.checkpoint().status.total_samples_count, 3 * 1440);
}
