//! The forms that a benchmark's results take, and the cause of their tail.

mod support;

use serde_json::{Value, json};
use support::{column, report, run, run_in_empty_folder};

fn list<'a>(value: &'a Value, field: &str) -> &'a [Value] {
    value[field].as_array().unwrap()
}

fn number(value: &Value, field: &str) -> f64 {
    value[field].as_f64().unwrap()
}

#[test]
fn osus_options_give_osus_layout() {
    for (test, field, scale) in
        [("latency", "Latency (us)", 1), ("bandwidth", "(MB/s)", 1), ("rate", "Messages/s", 2)]
    {
        let ended = run(&format!("$S bench {test} -m 2:8 -i 7 -x 1 -c --format osu"));
        let (header, rows): (Vec<_>, Vec<_>) =
            ended.stdout.lines().partition(|line| line.starts_with('#'));
        assert!(header[1].starts_with("# Size") && header[1].contains(field), "{}", ended.stdout);
        for (row, size) in rows.iter().zip(["2 ", "4 ", "8 "]) {
            let cells: Vec<_> = row.split_whitespace().collect();
            assert!(
                row.starts_with(size)
                    && cells[1].parse::<f64>().is_ok()
                    && cells[1 + scale] == "Pass",
                "{row}"
            );
        }
        assert_eq!(rows.len(), 3);
    }
    let report = report("$S bench allreduce -m 16 -i 7 -x 0");
    assert_eq!((column(&report, "size"), column(&report, "iters")), (vec![8, 16], vec![7, 7]));
}

#[test]
fn a_stopped_responder_shows_in_the_tail_and_is_named() {
    // The pause is only to be well inside the run.
    let stop = r#"[ $SPINWIRE_RANK = 0 ] || (sleep 1; kill -STOP $$; sleep 0.1; kill -CONT $$) & exec "$@""#;
    for fabric in ["shm", "udp"] {
        let report = report(&format!(
            "$S run -n 2 -- sh -c '{stop}' - $S bench rpc --rate 10k --duration 2s --fabric {fabric}"
        ));
        let (row, worst) = (&report["results"][0], &report["results"][0]["worst"][0]);
        assert!(number(row, "p99_ns") > 50e6 && number(row, "max_ns") > 95e6, "{row}");
        assert_eq!(
            (&row["tail"]["cause"], &row["tail"]["stalled_rank"]),
            (&json!("stall"), &json!(1)),
            "{row}"
        );
        assert!(
            worst["peer"] == 1 && worst["cause"] == "stall" && number(worst, "peer_gap_ns") > 95e6,
            "{worst}"
        );

        let (seconds, at) =
            (list(row, "intervals"), number(worst, "at_s") + number(worst, "time_ns") / 1e9);
        assert_eq!(seconds.iter().map(|it| number(it, "iters")).sum::<f64>(), number(row, "iters"));
        assert!(
            seconds.len() == 2 && number(&seconds[(at as usize).min(1)], "max_ns") > 95e6,
            "{row}"
        );
        assert!(number(&report["system"][1], "voluntary_switches") >= 1.0);
    }
}

#[test]
#[ignore = "needs idle CPUs"]
fn one_percent_of_loss_shows_as_retransmits() {
    let attempt =
        |_| report("SPINWIRE_FAULTS=loss=1% $S bench rpc --rate 10k --duration 2s --fabric udp");
    // A host that stalls for some hundredths of the run is then rightly named, and that shows
    // nothing.
    let is_quiet = |it: &Value| number(&it["results"][0]["tail"], "stalls") < 500.0;
    let lossy = (0..30).map(attempt).find(is_quiet).expect("this host stalls all the time");
    assert_eq!(lossy["results"][0]["tail"]["cause"], "retransmits", "{}", lossy["results"][0]);
    assert_eq!(lossy["settings"], json!({"SPINWIRE_FABRIC": "udp", "SPINWIRE_FAULTS": "loss=1%"}));
}

#[test]
fn a_long_run_or_the_flag_adds_the_tail_to_the_table() {
    for line in ["barrier --duration 1s", "handoff --iters 100 --tail"] {
        let text = run(&format!("$S bench {line}")).stdout;
        for part in
            ["Over time", "By rank", "peer's gap", "tail", "forced switches", "rror counter"]
        {
            assert!(text.contains(part), "no {part:?} in {text}");
        }
    }
}

#[test]
fn jitter_finds_the_time_that_its_thread_was_stopped() {
    let report = report(
        r#"sh -c '(sleep 0.5; kill -STOP $$; sleep 0.2; kill -CONT $$) & exec "$@"' - $S bench jitter --duration 1s"#,
    );
    let row = &report["results"][0];
    assert!(
        report["ranks"] == 1 && number(row, "max_ns") > 95e6 && number(row, "lost") > 0.05,
        "{row}"
    );
    assert_eq!(
        list(
            &support::report("$S run -n 2 -- $S bench jitter --iters 99")["results"][0],
            "by_rank"
        )
        .len(),
        2
    );
}

#[test]
fn incast_has_a_result_for_each_sender() {
    for faults in ["", "SPINWIRE_FABRIC=udp SPINWIRE_FAULTS=loss=2%"] {
        let report = report(&format!(
            "{faults} $S bench incast --ranks 4 --size 0:32k --iters 2 --validate"
        ));
        for row in list(&report, "results") {
            let senders: Vec<_> = list(row, "by_rank")
                .iter()
                .map(|it| ["rank", "peer", "iters"].map(|name| number(it, name)))
                .collect();
            assert_eq!(senders, [[1.0, 0.0, 2.0], [2.0, 0.0, 2.0], [3.0, 0.0, 2.0]]);
        }
    }
}

#[test]
fn the_page_stands_alone_and_keeps_names_as_text() {
    for (test, parts) in [
        (
            "latency --size 8:64",
            &["Percentiles", "Latency over time", "Latency by size", "Bandwidth by size"][..],
        ),
        ("pairs --ranks 3", &[r#"class="matrix""#, "Passed: 3 of 3"]),
    ] {
        let ended = run_in_empty_folder(&format!(
            r#"SPINWIRE_KEY=hush SPINWIRE_REGISTRATION_POOL='<script>"x' $S bench {test} --iters 9 --html '<img src=x>.html' >/dev/null; cat *.html"#
        ));
        let page = &ended.stdout;
        assert!(
            parts
                .iter()
                .chain(&["&#60;script&#62;&#34;x", "&#60;img", "kernel"])
                .all(|part| page.contains(part)),
            "{page}"
        );
        assert!(
            ["<script", "<img", "<link", "http:", "https:", "NaN", "hush"]
                .iter()
                .all(|part| !page.contains(part)),
            "{page}"
        );
    }
}

#[test]
fn a_file_that_cannot_be_written_is_found_before_the_run() {
    let ended = run_in_empty_folder(
        "echo old >log; $S bench latency --duration 1h --hlog log --html no/page; cat log",
    );
    assert!(
        ended.stderr.contains(r#"cannot write "no/page""#) && ended.stdout == "old\n",
        "{}",
        ended.stderr
    );
}

#[test]
#[ignore = "needs Java"]
fn javas_reader_finds_in_the_log_what_the_report_says() {
    let read = "java -cp /usr/share/java/hdrhistogram.jar org.HdrHistogram.HistogramLogProcessor -outputValueUnitRatio 1 -i log";
    for (sizes, tag, row) in [("8 --duration 50ms", "", 0), ("8:32 --iters 500", "-tag 16", 1)] {
        let ended = run_in_empty_folder(&format!(
            "$S bench latency --size {sizes} --hlog log --format json; {read} {tag}"
        ));
        let (json, read) = ended.stdout.split_once('\n').unwrap();
        let row = &serde_json::from_str::<Value>(json).unwrap()["results"][row];
        let totals = read.lines().find_map(|line| line.strip_prefix("#[Max")).unwrap();
        let totals: Vec<f64> =
            totals.split([' ', ',', ']']).filter_map(|word| word.parse().ok()).collect();
        let most = list(row, "intervals").iter().map(|it| number(it, "max_ns")).fold(0.0, f64::max);
        assert_eq!(totals, [most, number(row, "iters")]);
    }
}

#[test]
fn progress_goes_to_a_terminal_and_is_taken_away() {
    let bench = "$S bench latency --size 8 --duration 900ms";
    let shown = run(&format!("script -qec '{bench}' /dev/null")).stdout;
    assert!(
        shown.contains("% 8 B\r") && shown.contains("\x1b[K\r") && shown.contains("latency on shm"),
        "{shown:?}"
    );
    assert_eq!(run(bench).stderr, "");
}

#[test]
fn every_format_says_what_was_measured_and_that_a_busy_loop_disturbed_it() {
    let busy = r#"for cpu in $(seq $((2 * $(nproc)))); do timeout 20 sh -c 'while :; do :; done' & loops+=($!); done
        trap 'kill ${loops[@]}' EXIT"#;
    let ended = run_in_empty_folder(&format!(
        "{busy}; bench=\"$S bench latency --size 8 --duration 100ms --touch\"
        for format in table json csv; do $bench --format $format; echo =====; done
        $bench --format osu --html page --hlog log; echo =====; cat page; echo =====; cat log"
    ));
    assert_eq!(ended.stdout.split("=====").count(), 6, "{}", ended.stderr);
    for output in ended.stdout.split("=====") {
        assert!(
            ["disturbed", "touched", "resolution"].iter().all(|word| output.contains(word)),
            "{output}"
        );
    }
}

#[test]
fn a_percentile_without_enough_samples_is_left_out() {
    let text = run("$S bench latency --size 8 --iters 1000 --format csv").stdout;
    let [names, cells] = [0, 1].map(|at| text.lines().nth(at).unwrap().split(','));
    let rare =
        names.zip(cells).filter(|(name, _)| name.starts_with('p')).map(|(_, cell)| cell.is_empty());
    assert_eq!(Vec::from_iter(rare), [false, false, true, true], "{text}");
    let text = run("$S bench latency --size 8 --iters 1000").stdout;
    assert_eq!(text.lines().nth(2).unwrap().matches(" -").count(), 2, "{text}");
}

#[test]
fn repeats_give_the_median_run_and_tell_a_change_from_noise() {
    let repeated = report("$S bench latency --size 8 --iters 50 --repeat 3");
    let row = &repeated["results"][0];
    let mut means = Vec::from_iter(list(row, "runs").iter().map(|run| number(run, "mean_ns")));
    means.sort_by(f64::total_cmp);
    assert_eq!((means.len(), means[1]), (3, number(row, "mean_ns")));

    let with = |means: [f64; 3], touched: bool| {
        let mut report = repeated.clone();
        (report["touched"], report["results"][0]["mean_ns"]) = (touched.into(), means[1].into());
        (0..3).for_each(|run| report["results"][0]["runs"][run]["mean_ns"] = means[run].into());
        report.to_string().replace('\'', "")
    };
    for (means, touched, status, word) in
        [([230.0, 300.0, 310.0], false, 0, "noise"), ([290.0, 300.0, 310.0], true, 1, "slower")]
    {
        let (first, second) = (with([190.0, 200.0, 250.0], false), with(means, touched));
        let ended = run_in_empty_folder(&format!(
            "echo '{first}' >a; echo '{second}' >b; $S bench compare a b --fail-above 10%"
        ));
        assert!(
            ended.status == Some(status) && ended.stdout.contains(&format!("  {word}\n")),
            "{}",
            ended.stdout
        );
        assert_eq!(ended.stdout.contains("differ in their settings: touched"), touched);
    }
}

#[test]
fn what_the_first_release_stored_still_opens() {
    let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored");
    let ended = run_in_empty_folder(&format!(
        "SPINWIRE_CONFIG='{stored}/settings.toml' $S bench latency --size 8:16 --iters 9 --format json >new
        cat new; $S bench compare '{stored}/report.json' new"
    ));
    assert!(ended.status == Some(0) && ended.stdout.contains("16 B"), "{}", ended.stderr);
    fn assert_keeps(old: &Value, new: &Value) {
        for (name, value) in
            old.as_object().into_iter().flatten().filter(|(name, _)| *name != "nic_errors")
        {
            assert_keeps(value, new.get(name).unwrap_or_else(|| panic!("{name} is missing")));
        }
        old.get(0).zip(new.get(0)).into_iter().for_each(|(old, new)| assert_keeps(old, new));
    }
    let old = std::fs::read_to_string(format!("{stored}/report.json")).unwrap();
    let [old, new] =
        [&old, ended.stdout.lines().next().unwrap()].map(|it| serde_json::from_str(it).unwrap());
    assert_keeps(&old, &new);
}

const STORED: &str = r#"{"schema": 1, "test": "latency", "fabric": "verbs", "ranks": 2, "results": [
  {"size": 8, "mean_ns": 1000.0, "p50_ns": 900, "p99_ns": 2000, "p999_ns": 3000, "max_ns": 9000},
  {"size": 64, "mean_ns": 1200.0, "p50_ns": 900, "p99_ns": 4000, "p999_ns": 5000, "max_ns": 9000}]}"#;

fn compare(second: &str, options: &str) -> support::Ended {
    run_in_empty_folder(&format!("echo '{STORED}' >a; {second} >b; $S bench compare a b {options}"))
}

#[test]
fn a_comparison_shows_changes_and_fails_past_its_limit() {
    let slower = "sed 's/1000.0/1100.0/; s/: 4000/: 3000/' a";
    let ended = compare(slower, "");
    assert!(
        ended.status == Some(0)
            && ended.stdout.contains("1.00 µs  1.10 µs  +10.0%")
            && ended.stdout.contains("-25.0%"),
        "{}",
        ended.stdout
    );
    for (options, status) in [("10%", 0), ("9.9%", 1), ("0% --metric p99", 0), ("10", 2)] {
        assert_eq!(
            compare(slower, &format!("--fail-above {options}")).status,
            Some(status),
            "{options}"
        );
    }
    assert!(
        compare(slower, "--fail-above 5%")
            .stderr
            .contains("the mean has regressed at 8 B (+10.0%)")
    );
    let fresh = compare("$S bench latency --size 8:16 --iters 5 --format json", "").stdout;
    assert!(
        ["and then latency on shm", "only in the first: 64 B", "only in the second: 16 B"]
            .iter()
            .all(|it| fresh.contains(it)),
        "{fresh}"
    );
}

#[test]
fn a_report_is_read_as_it_was_saved_or_the_trouble_is_named() {
    let clean = compare("cat a", "").stdout;
    for saved in
        [r"(printf '\xef\xbb\xbf'; sed 's/$/\r/' a)", "(echo srun: job 7 queued; cat a; echo done)"]
    {
        assert_eq!(compare(saved, "").stdout, clean, "{saved}");
    }
    for (saved, trouble) in [
        ("iconv -t UTF-16 a", "is not UTF-8"),
        ("true", "has no JSON object"),
        ("head -c 90 a", "EOF"),
        ("cat a a", "more than one report"),
        ("sed s/latency/rate/ a", r#"is of "latency", but "b" of "rate""#),
        (r#"sed 's/"size": /&9/' a"#, "no size in common"),
        (r#"sed 's/"schema": 1/"schema": 2/' a"#, "a later release"),
    ] {
        let ended = compare(saved, "");
        assert!(
            ended.status == Some(2) && ended.stderr.contains(trouble),
            "{saved}: {}",
            ended.stderr
        );
    }
}
