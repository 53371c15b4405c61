//! A diagnosis as text.

use std::fmt;

use super::Diagnosis;
use super::limits::Limits;
use crate::transport::net::driver::PortInfo;

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (cores, nodes) = (self.physical_cores, self.numa_nodes);
        writeln!(
            f,
            "CPUs\n  {} (physical cores: {cores}, NUMA nodes: {nodes})",
            ranges(&self.allowed_cpus)
        )?;
        let fabrics = self.fabrics.iter().map(|fabric| {
            let status = if fabric.usable { "yes" } else { "no" };
            vec![
                fabric.name.into(),
                format!("priority {}", fabric.priority),
                format!("{status}: {}", fabric.reason),
            ]
        });
        section(f, "Fabrics", fabrics)?;
        section(f, "RDMA ports", self.ports.iter().flat_map(port_rows))?;
        if let Some(interfaces) = &self.interfaces {
            let rows = interfaces.iter().map(|interface| {
                let notes =
                    [(!interface.is_up).then_some("down"), interface.is_bridge.then_some("bridge")];
                let notes = notes.into_iter().flatten().collect::<Vec<_>>().join(", ");
                vec![
                    interface.name.clone(),
                    format!("{}/{}", interface.address, interface.prefix),
                    format!("MTU {}", shown(interface.mtu)),
                    notes,
                ]
            });
            section(f, "Network interfaces", rows)?;
        }
        if let Some(limits) = &self.limits {
            section(f, "Limits", limit_rows(limits))?;
        }
        let plan = self.cores.iter().enumerate().map(|(index, core)| {
            let port = core
                .device
                .as_ref()
                .zip(core.port)
                .map(|(device, port)| format!("{device}:{port}"));
            vec![
                index.to_string(),
                shown(core.cpu),
                shown(core.numa_node),
                shown(port),
                core.reason.clone(),
            ]
        });
        let titles = ["core", "CPU", "node", "port", "reason"].map(String::from).into();
        section(f, "Plan", std::iter::once(titles).chain(plan))?;
        let problems = self
            .problems
            .iter()
            .flat_map(|p| [vec![p.problem.clone()], vec![format!("  To mend it: {}", p.remedy)]]);
        section(f, "Problems", problems)
    }
}

fn shown(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

fn port_rows(port: &PortInfo) -> Vec<Vec<String>> {
    let (mtu, lid) = (
        (port.mtu > 0).then(|| format!("MTU {}", port.mtu)),
        port.lid.map(|lid| format!("LID {lid}")),
    );
    let facts = [port.state, port.link_layer].map(String::from).into_iter().chain(mtu).chain(lid);
    let facts: Vec<_> = facts
        .chain(port.rate.clone())
        .chain(port.partition_key.map(|key| format!("partition key {key:#06x}")))
        .chain(port.firmware.iter().map(|version| format!("firmware {version}")))
        .chain(port.interfaces.clone())
        .chain(port.subnets.clone())
        .filter(|fact| !fact.is_empty())
        .collect();
    let unusable = port.problem.iter().map(|problem| format!("not used, since it {problem}"));
    let details = unusable
        .chain(port.gids.iter().map(|gid| format!("GID {gid}")))
        .map(|line| vec![String::new(), line]);
    std::iter::once(vec![port.name(), facts.join(", ")]).chain(details).collect()
}

fn limit_rows(limits: &Limits) -> impl Iterator<Item = Vec<String>> {
    let kib = |bytes: usize| format!("{} KiB", bytes >> 10);
    [
        ("locked memory", limits.locked_bytes.map_or("unlimited".into(), kib)),
        ("open files", limits.open_files.map_or("unlimited".into(), |files| files.to_string())),
        ("CPU quota", limits.cpu_quota.map_or("none".into(), |quota| format!("{quota} CPUs"))),
        ("socket buffers", shown(limits.udp_buffer_bytes.map(kib))),
        ("free huge pages", shown(limits.free_huge_pages)),
        ("single copy", limits.single_copy_obstacle.clone().unwrap_or("allowed".into())),
    ]
    .into_iter()
    .map(|(name, value)| vec![name.into(), value])
}

/// Names may come from a file, so control characters in a cell are shown and not obeyed.
fn section(
    f: &mut fmt::Formatter<'_>,
    title: &str,
    rows: impl Iterator<Item = Vec<String>>,
) -> fmt::Result {
    let tame = |cell: String| {
        cell.chars()
            .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.into() })
            .collect()
    };
    let rows: Vec<Vec<String>> = rows.map(|row| row.into_iter().map(tame).collect()).collect();
    writeln!(f, "\n{title}{}", if rows.is_empty() { "\n  none" } else { "" })?;
    let width = |column: usize| {
        rows.iter()
            .filter_map(|row| row.get(column))
            .map(|cell| cell.chars().count())
            .max()
            .unwrap_or(0)
    };
    let widths: Vec<_> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    for row in &rows {
        let line: String = row
            .iter()
            .zip(&widths)
            .map(|(cell, &width)| format!("  {cell}{}", " ".repeat(width - cell.chars().count())))
            .collect();
        writeln!(f, "{}", line.trim_end())?;
    }
    Ok(())
}

/// Such as `0-3,8`.
fn ranges(cpus: &[u32]) -> String {
    let range = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    cpus.chunk_by(|a, b| a + 1 == *b).map(range).collect::<Vec<_>>().join(",")
}
