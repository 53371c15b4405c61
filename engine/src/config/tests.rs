use super::*;

fn read(variables: &[(&str, &str)]) -> Result<Config> {
    Config::default()
        .with_variables(&Environment::new(variables.iter().copied()))
        .and_then(|config| config.check().map(|()| config))
}

fn read_file(bytes: &[u8], variables: &[(&str, &str)]) -> Result<Config> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    read(&[variables, &[("SPINWIRE_CONFIG", file.path().to_str().unwrap())]].concat())
}

#[test]
fn untidy_values_mean_the_same_as_clean_ones() {
    let config = read(&[
        (CORES, " 2\r"),
        (PIN, "Off"),
        (PEER_TIMEOUT, "500 MS"),
        (JOIN_TIMEOUT, "1.5s"),
        (FABRIC, " SHM , Verbs,"),
        (PARTITION_KEY, "0X8001"),
        (FAULTS, "Loss = 1 % , reorder=0.05,seed=7,"),
        (LOG, "Info"),
        (RANK, ""),
    ])
    .unwrap();
    assert_eq!((config.cores, config.pin, config.log_level()), (2, false, "info"));
    assert_eq!([config.peer_timeout, config.join_timeout], [500, 1500].map(Duration::from_millis));
    let parsed = config.parse().unwrap();
    assert_eq!(parsed.fabrics.names().collect::<Vec<_>>(), ["shm", "verbs"]);
    assert_eq!(parsed.steering.partition_key, Some(0x8001));
    assert_eq!(
        parsed.faults,
        Some(FaultRates { loss: 0.01, duplicate: 0.0, reorder: 0.05, seed: 7 })
    );
    for ports in ["7400-7499", " 7400 - 7499\r", "7400:7499", "7400..7499", "7400\u{2013}7499"] {
        assert_eq!(read(&[(PORTS, ports)]).unwrap().changes(), [(PORTS, "7400-7499".into())]);
    }
    assert_eq!(read(&[(PORTS, "7400")]).unwrap().ports, Config::default().ports(7400..=7400).ports);
    for size in ["4096", "4k", "4KiB", "4 KB"] {
        assert_eq!(read(&[(MTU, size)]).unwrap().mtu.0, Some(4096));
    }
}

#[test]
fn a_file_means_the_same_as_the_builder_and_the_environment_wins() {
    let built = Config::default()
        .cores(3)
        .pin(false)
        .fabric("shm,udp")
        .mtu(4096)
        .peer_timeout(Duration::from_secs(2));
    let clean = "cores = 3\npin = false\nfabric = \"shm,udp\"\nmtu = 4096\npeer_timeout = \"2s\"\n";
    let untidy = "\u{feff}# mine\r\nCores=\"3\"\r\nSPINWIRE_PIN = 'No'\r\nfabric = [\"shm\", \"udp\"]\r\n\
                  mtu = \"4k\"\r\npeer-timeout = \" 2 S \"";
    for text in [clean, untidy] {
        assert_eq!(format!("{:?}", read_file(text.as_bytes(), &[]).unwrap()), format!("{built:?}"));
    }
    assert_eq!(read_file(clean.as_bytes(), &[(CORES, "5")]).unwrap().cores, 5);
}

#[test]
fn a_bad_variable_is_named_with_the_cause_and_the_nearest_valid_one() {
    let cases: &[(&[(&str, &str)], &str)] = &[
        (&[(CORES, "0")], "SPINWIRE_CORES: is 0, but must be at least 1"),
        (&[(CORES, "-1")], "SPINWIRE_CORES: \"-1\" is not a whole number"),
        (&[(PIN, "flase")], "SPINWIRE_PIN: \"flase\" is not a switch (did you mean false?)"),
        (&[(PEER_TIMEOUT, "10")], "SPINWIRE_PEER_TIMEOUT: \"10\" is not a time with a unit"),
        (&[(PEER_TIMEOUT, "1ms")], "SPINWIRE_PEER_TIMEOUT: is 1ms, but must be at least 50ms"),
        (&[(JOIN_TIMEOUT, "99999years")], "SPINWIRE_JOIN_TIMEOUT: is"),
        (
            &[(FABRIC, "verb")],
            "SPINWIRE_FABRIC: \"verb\" is not a fabric (did you mean verbs?); choose from shm, verbs, udp",
        ),
        (&[(FABRIC, "^shm,verbs,udp")], "SPINWIRE_FABRIC: leaves out every fabric"),
        (&[(FABRIC, "shm,^verbs")], "SPINWIRE_FABRIC: \"shm,^verbs\" mixes"),
        (&[(FAULTS, "los=1%")], "SPINWIRE_FAULTS: \"los\" is not a fault (did you mean loss?)"),
        (&[(FAULTS, "loss=1")], "SPINWIRE_FAULTS: \"1\" is not a chance"),
        (&[(FAULTS, "loss=nan%")], "SPINWIRE_FAULTS: \"nan%\" is not a chance"),
        (&[(PORTS, "7499-7400")], "SPINWIRE_PORTS: is 7499-7400, but must run upwards"),
        (&[(PORTS, "0-9")], "SPINWIRE_PORTS: is 0-9, but must run upwards from 1"),
        (&[(PORTS, "7400-70000")], "SPINWIRE_PORTS: \"7400-70000\" is not a range of ports"),
        (&[(GID, "first")], "SPINWIRE_GID: \"first\" is neither an index nor an address"),
        (&[(SERVICE_LEVEL, "16")], "SPINWIRE_SERVICE_LEVEL: is 16, but must be at most 15"),
        (
            &[("SPINWIRE_FABRICS", "shm")],
            "SPINWIRE_FABRIC: \"SPINWIRE_FABRICS\" is set, which looks like",
        ),
        (&[("spinwire_cores", "2")], "SPINWIRE_CORES: \"spinwire_cores\" is set"),
        (&[("SPINWIRE_CONFIG", "/no/such")], "SPINWIRE_CONFIG: cannot read \"/no/such\""),
        (&[(RANK, "1")], "SPINWIRE_SIZE: is needed with SPINWIRE_RANK"),
        (&[(RANK, "2"), (SIZE, "2")], "SPINWIRE_RANK: is 2, but must be at most 1"),
        (&[(RANK, "0"), (SIZE, "2")], "SPINWIRE_ROOT: is needed"),
    ];
    for (variables, expected) in cases {
        let message = read(variables).unwrap_err().to_string();
        assert!(message.starts_with(expected), "{message}");
    }
    assert!(
        read(&[("SPINWIRE_MY_OWN_THING", "1"), ("SPINWIRE_BIN", "x"), (FABRIC, "^xdp")]).is_ok()
    );
}

#[test]
fn a_bad_file_is_named_with_the_cause() {
    let cases: &[(&[u8], &str)] = &[
        (b"peer_timout = \"1s\"", "\"peer_timout\" is not a setting (did you mean peer_timeout?)"),
        (b"cores = 1\nkey = hunter2", "line 2: "),
        (b"ports = [7400, 7499]", "is not a range of ports up to 65535, such as 7400-7499"),
        (b"cores = 0", "\", SPINWIRE_CORES: is 0"),
        (b"fabric = ['^udp', 'shm']", "fabric mixes names to use with names to leave out"),
        (b"log = 'warning'", "(did you mean warn?)"),
        (b"cores = 1\nCORES = 2", "cores is set twice"),
        (b"peer_timeout = 10", "peer_timeout: \"10\" is not a time with a unit"),
        (b"[cores]\nx = 1", "cores must be text, a number or a list"),
        (b"\xff\xfec\0o\0", "is not UTF-8 text"),
    ];
    for (bytes, expected) in cases {
        let message = read_file(bytes, &[]).unwrap_err().to_string();
        assert!(message.contains(expected) && !message.contains("hunter2"), "{message}");
    }
}

#[test]
fn the_key_stays_out_of_debug_output() {
    let shown = format!("{:?}", Config::default().key("hunter2"));
    assert!(shown.contains("key: <hidden>") && !shown.contains("hunter2"), "{shown}");
}

/// `UPDATE_DOCS=1 cargo test reference_page` writes the table anew.
#[test]
fn the_reference_page_has_every_setting_as_it_is_defined() {
    let mut table = "| Setting | Meaning | Default |\n|---|---|---|\n".to_owned();
    for settings::Setting { variable, meaning, default, .. } in SETTINGS {
        let default = if default.is_empty() { String::new() } else { format!("`{default}` ") };
        table += &format!("| `{variable}` |{meaning} | {default}|\n");
    }
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/settings.md");
    let page = std::fs::read_to_string(path).unwrap();
    let start = page.find("| Setting |").unwrap();
    let end = start + page[start..].find("\n\n").unwrap() + 1;
    if std::env::var("UPDATE_DOCS").is_ok() {
        std::fs::write(path, [&page[..start], &table, &page[end..]].concat()).unwrap();
    } else {
        assert_eq!(page[start..end], table, "run this test with UPDATE_DOCS=1");
    }
}
