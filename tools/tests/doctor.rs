//! `spinwire doctor`.

mod support;

use support::{report, run};

#[test]
fn this_machine_gets_a_plan_inside_the_mask() {
    let last_cpu = "$(grep -oP 'Cpus_allowed_list:.*?\\K[0-9]+$' /proc/self/status)";
    let report = report(&format!("taskset -c {last_cpu} $S doctor"));
    assert_eq!(report["allowed_cpus"].as_array().unwrap(), &[report["cores"][0]["cpu"].clone()]);
    let text = run(&format!("taskset -c {last_cpu} $S doctor --cores 2")).stdout;
    for expected in [
        "Fabrics",
        "RDMA ports",
        "Limits",
        "Plan",
        "2 cores share 1 CPUs",
        "To mend it: use fewer cores",
    ] {
        assert!(text.contains(expected), "{text}");
    }
}

#[test]
fn a_file_that_is_no_topology_is_a_wrong_call() {
    for file in ["/no/such.xml", "/dev/null", "Cargo.toml"] {
        let ended = run(&format!("$S doctor --topology {file}"));
        assert!(ended.status == Some(2) && ended.stderr.contains(file), "{}", ended.stderr);
    }
}

#[cfg(feature = "hwloc")]
mod made_up_machines {
    use super::*;

    /// Two sockets of two cores of two threads, numbered sparsely: core `c` has CPUs `2c` and
    /// `2c + 16`. Devices are on the given socket, or with `None` on the machine.
    fn machine(devices: &[(&str, Option<u32>)]) -> String {
        let object = |kind: &str, index: u32, cpus: u32, nodes: u32, inside: String| {
            format!(
                "<object type=\"{kind}\" os_index=\"{index}\" cpuset=\"{cpus:#x}\" complete_cpuset=\"{cpus:#x}\" \
                 nodeset=\"{nodes:#x}\" complete_nodeset=\"{nodes:#x}\">\n{inside}</object>\n"
            )
        };
        let attached = |place| -> String {
            let device = |(bus, (name, _)): (usize, &(&str, _))| {
                format!(
                    "<object type=\"PCIDev\" pci_busid=\"0000:0{bus}:00.0\" pci_type=\"0207 [15b3:1017] [15b3:0007] 00\">\n\
                     <object type=\"OSDev\" name=\"{name}\" osdev_type=\"3\"/>\n</object>\n"
                )
            };
            devices.iter().enumerate().filter(|(_, device)| device.1 == place).map(device).collect()
        };
        let socket = |node: u32| {
            let (cpus, nodes) = (0x5_0005 << (4 * node), 1 << node);
            let core = |core: u32| {
                let threads = [2 * core, 2 * core + 16]
                    .map(|cpu| object("PU", cpu, 1 << cpu, nodes, String::new()));
                object("Core", core, 0x1_0001 << (2 * core), nodes, threads.concat())
            };
            let memory = object("NUMANode", node, cpus, nodes, String::new());
            object(
                "Package",
                node,
                cpus,
                nodes,
                memory + &core(2 * node) + &core(2 * node + 1) + &attached(Some(node)),
            )
        };
        let all = object("Machine", 0, 0x55_0055, 3, socket(0) + &socket(1) + &attached(None));
        format!(
            "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<topology version=\"2.0\">\n{all}</topology>\n"
        )
    }

    /// Each core as CPU/node/device.
    fn plan(xml: &str, settings: &str, cores: u32) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, xml).unwrap();
        let report = report(&format!(
            "{settings} $S doctor --cores {cores} --topology {}",
            file.path().display()
        ));
        let show = |core: &serde_json::Value| {
            assert!(
                core["reason"].is_string() && core["port"].is_null() == core["device"].is_null()
            );
            format!(
                "{}/{}/{}",
                core["cpu"],
                core["numa_node"],
                core["device"].as_str().unwrap_or("-")
            )
        };
        report["cores"].as_array().unwrap().iter().map(show).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn cores_go_near_the_device_and_to_hyperthreads_last() {
        let xml = machine(&[("a", Some(1))]);
        assert_eq!(plan(&xml, "", 6), "4/1/a 6/1/a 0/0/a 2/0/a 20/1/a 22/1/a");
        assert_eq!(plan(&format!("\u{feff}{}", xml.replace('\n', "\r\n")), "", 2), "4/1/a 6/1/a");
    }

    #[test]
    fn each_socket_uses_its_own_devices_in_turn_unless_they_are_left_out() {
        let xml = machine(&[("a", Some(0)), ("b", Some(0)), ("c", Some(1))]);
        assert_eq!(plan(&xml, "", 4), "0/0/a 2/0/b 4/1/c 6/1/c");
        assert_eq!(plan(&xml, "SPINWIRE_DEVICE=^a,b", 3), "4/1/c 6/1/c 0/0/c");
    }

    #[test]
    fn a_damaged_file_is_refused_with_what_it_lacks() {
        for name in ["cpuset", "complete_cpuset", "nodeset", "complete_nodeset", "os_index"] {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, machine(&[]).replace(&format!(" {name}="), " other=")).unwrap();
            let ended = run(&format!("$S doctor --topology {}", file.path().display()));
            assert!(
                ended.status == Some(2) && ended.stderr.contains(&format!("lacks its {name};")),
                "{}",
                ended.stderr
            );
        }
    }

    #[test]
    fn a_device_of_unknown_place_is_used_and_no_device_is_null() {
        assert_eq!(plan(&machine(&[("u", None), ("c", Some(1))]), "", 3), "4/1/c 6/1/c 0/0/u");
        assert_eq!(plan(&machine(&[]), "", 2), "0/0/- 2/0/-");
    }
}

#[test]
fn a_process_that_cannot_meet_its_job_still_reports_on_its_host() {
    let job = "SPINWIRE_RANK=0 SPINWIRE_SIZE=2 SPINWIRE_ROOT=@doctor-$$ SPINWIRE_JOIN_TIMEOUT=50ms";
    let ended = run(&format!("{job} $S doctor"));
    assert!(ended.status == Some(1) && ended.stdout.contains("Fabrics"), "{}", ended.stderr);
    assert!(ended.stderr.contains("process 1 did not arrive"), "{}", ended.stderr);
}

#[test]
#[cfg(feature = "verbs")]
fn no_device_is_opened_until_forks_are_safe() {
    for (flags, calls, problem) in [
        ("-DFORK_STATUS=0 -DFORK_INIT=0", "[fork_init][open_device]", "No such device"),
        ("-DFORK_STATUS=2 -DFORK_INIT=0", "[open_device]", "No such device"),
        ("-DFORK_STATUS=0 -DFORK_INIT=EINVAL", "[fork_init]", "RDMAV_FORK_SAFE=1"),
    ] {
        let line = format!("{} $S doctor --format json", support::with_fork_status(flags));
        let ended = support::run_in_empty_folder(&line);
        assert_eq!(ended.stderr, calls);
        assert!(ended.stdout.contains(problem), "{}", ended.stdout);
    }
}
