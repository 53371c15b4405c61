//! The command on the model NIC, and the model itself.

mod support;

use support::{column, counter, report, run, run_in_empty_folder};

const PROJECT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn on_model(command: &str) -> String {
    format!("'{PROJECT}/scripts/model-nic' timeout -k 5 120 {command}")
}

#[test]
#[ignore = "needs the model NIC"]
fn messages_collectives_calls_and_one_sided_operations_are_validated() {
    for (bench, sizes) in [
        ("latency --size 1:256KiB --iters 20", 19),
        ("rate --size 8 --iters 100", 1),
        ("barrier --iters 100", 1),
        ("bandwidth --size 128KiB:1MiB --iters 2", 4),
        ("allreduce --size 8:1MiB --iters 10", 18),
        ("rpc --size 8:1MiB --iters 10", 18),
        ("put --iters 5", 21),
        ("get --iters 5", 21),
        ("atomic --iters 100", 1),
    ] {
        let report = report(&on_model(&format!("$S bench {bench} --fabric verbs --validate")));
        assert!(report["fabric"] == "verbs" && report["validated"] == true, "{report}");
        assert_eq!(column(&report, "size").len(), sizes, "{report}");
        assert!(counter(&report, "datagrams_received") >= 100.0, "{report}");
        assert_eq!(counter(&report, "rdma_bytes"), 0.0);
    }
}

#[test]
#[ignore = "needs the model NIC"]
fn plain_sends_each_ring_the_doorbell_and_those_of_a_batch_share_one() {
    for (flag, expected) in [("", 0.5..1.5), ("--batch", 8.0..65.0)] {
        let bench = format!("$S bench rate --fabric verbs --iters 500 --validate {flag}");
        let report = report(&on_model(&bench));
        let ratio = counter(&report, "messages_sent") / counter(&report, "doorbells");
        assert!(expected.contains(&ratio), "{report}");
    }
}

#[test]
#[ignore = "needs the model NIC"]
fn the_raw_endpoint_is_validated() {
    let report = report(&on_model("$S bench datagram --size 0:4k --iters 10 --validate"));
    assert!(report["fabric"] == "verbs" && report["validated"] == true, "{report}");
}

#[test]
#[ignore = "needs the model NIC"]
fn sleeping_ranks_with_different_lids_wake_each_other() {
    let rank = "MODEL_NIC_HOST=$SPINWIRE_RANK SPINWIRE_IDLE=sleep exec \"$0\" \"$@\"";
    let bench = "$S bench latency --fabric verbs --size 8 --iters 2000 --validate";
    let report = report(&on_model(&format!("$S run -n 2 -- bash -c '{rank}' {bench}")));
    assert!(report["fabric"] == "verbs" && counter(&report, "sleeps") > 0.0, "{report}");
}

#[test]
#[ignore = "needs the model NIC"]
fn the_model_raises_events_drops_and_flushes_as_a_device_does() {
    let ended = run_in_empty_folder(&format!(
        "cc -O2 -Wall -Werror '{PROJECT}/bench/model-nic/tests/verbs.c' -libverbs -o verbs && {}",
        on_model("./verbs")
    ));
    let counted = "model NIC: 2 dropped for want of a receive, 1 undeliverable";
    assert!(ended.status == Some(0) && ended.stderr.contains(counted), "{}", ended.stderr);
}

#[test]
#[ignore = "needs the model NIC"]
fn a_mistake_in_the_cards_is_named() {
    for (cards, cause) in [
        ("speed=25", "MODEL_NIC_CARDS has no field 'speed'"),
        ("net=1;depth=many", "depth must be a number from 1 to 8192, not 'many'"),
    ] {
        let ended = run(&format!("MODEL_NIC_CARDS='{cards}' {}", on_model("$S doctor")));
        assert!(ended.status == Some(2) && ended.stderr.contains(cause), "{}", ended.stderr);
    }
}

/// The datagrams that each card has sent in a benchmark on such cards.
fn sent_by_card(cards: &str, bench: &str) -> Vec<u64> {
    let command = format!("$S bench {bench} --fabric verbs --size 8 --iters 1000 --validate");
    let ended = run(&format!("MODEL_NIC_CARDS='{cards}' {}", on_model(&command)));
    assert_eq!(ended.status, Some(0), "{cards}: {}", ended.stderr);
    let counts = ended.stderr.rsplit_once("sent by card:").unwrap().1;
    counts.split_whitespace().map(|count| count.parse().unwrap()).collect()
}

#[test]
#[ignore = "needs the model NIC"]
fn ranks_spread_only_over_equal_cards_on_one_fabric() {
    for (cards, used) in [
        ("gbit=25;gbit=200", &[1][..]),
        ("gbit=25;net=1", &[1]),
        ("net=0;net=1", &[0]),
        ("net=0,sm=1;net=1,sm=1", &[0]),
        ("net=0,sm=1;net=1,sm=1;net=1,sm=1", &[1, 2]),
        (";", &[0, 1]),
        ("pkeys=0x7fff:0x8012", &[0]),
    ] {
        let sent = sent_by_card(cards, "latency");
        assert_eq!(Vec::from_iter((0..8).filter(|&card| sent[card] >= 1000)), used, "{cards}");
    }
}

#[test]
#[ignore = "needs the model NIC"]
fn the_raw_endpoint_fits_a_card_that_gathers_few_pieces() {
    assert!(sent_by_card("sge=6", "datagram")[0] >= 2000);
}

#[test]
#[ignore = "needs the model NIC"]
fn limited_members_are_told_why_they_cannot_talk() {
    let on = |command| run(&format!("MODEL_NIC_CARDS=pkeys=0x7fff {}", on_model(command)));
    let ended = on("$S bench barrier --fabric verbs");
    assert!(
        ended.stderr.contains("limited members") && ended.stderr.contains("0x7fff"),
        "{}",
        ended.stderr
    );
    assert!(on("$S doctor").stdout.contains("partition key 0x7fff"));
}

#[test]
#[ignore = "needs the model NIC"]
fn collectives_go_on_when_a_card_dies() {
    for (cards, fabrics, spare, idle) in [
        ("dies=5000;", "verbs", "model1:1", "spin"),
        ("dies=5000;", "verbs,udp", "model1:1", "sleep"),
        ("dies=5000", "verbs,udp", "UDP", "spin"),
        ("dies=5000", "verbs,udp", "UDP", "sleep"),
    ] {
        let bench = format!(
            "$S bench allreduce --size 8:256KiB --iters 400 --validate --fabric {fabrics} --format json"
        );
        let ended =
            run(&format!("SPINWIRE_IDLE={idle} MODEL_NIC_CARDS='{cards}' {}", on_model(&bench)));
        assert_eq!(ended.status, Some(0), "{cards}: {}", ended.stderr);
        let warnings =
            Vec::from_iter(ended.stderr.lines().filter(|line| line.contains("does not answer")));
        assert!((1..=2).contains(&warnings.len()), "{}", ended.stderr);
        assert!(
            warnings.iter().all(|line| line.contains("model0:1") && line.contains(spare)),
            "{warnings:?}"
        );
        let report = serde_json::from_str(&ended.stdout).unwrap();
        assert!(
            counter(&report, "failovers") >= 1.0 && column(&report, "size").len() == 16,
            "{report}"
        );
    }
}

#[test]
#[ignore = "needs the model NIC"]
fn ranks_that_cannot_meet_on_their_first_choice_do_on_another() {
    let rank =
        "MODEL_NIC_HOST=$SPINWIRE_RANK MODEL_NIC_CARDS=${CARDS[SPINWIRE_RANK]} exec \"$0\" \"$@\"";
    for (cards, fabrics) in [
        // The hosts are cabled crosswise.
        (r#""net=0,sm=1;net=1,sm=1,gbit=100" "net=1,sm=1;net=0,sm=1,gbit=100""#, "verbs"),
        ("pkeys=0x7fff pkeys=0x7fff", "verbs,udp"),
    ] {
        let bench =
            format!("$S bench latency --fabric {fabrics} --size 1:64KiB --iters 20 --validate");
        let ended =
            run(&on_model(&format!("$S run -n 2 -- bash -c 'CARDS=({cards}); {rank}' {bench}")));
        assert!(
            ended.status == Some(0) && ended.stderr.contains("moves to a spare"),
            "{}",
            ended.stderr
        );
    }
}
