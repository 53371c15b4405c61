//! Pages of the manual, checked against the product.

use std::path::Path;

use crate::ROOT;

fn read(page: &str) -> String {
    std::fs::read_to_string(format!("{ROOT}/docs/{page}")).unwrap()
}

/// What a reader types: each `sh` block, and each block whose first line is a comment that names a
/// file. A `bash` block needs a cluster, or what only the reader knows.
pub fn as_script(page: &str) -> String {
    let (page, mut script) = (read(page), String::new());
    for (kind, block) in page.split("```").skip(1).step_by(2).map(|it| it.split_once('\n').unwrap())
    {
        let first = block.lines().next().and_then(|line| line.strip_prefix("// "));
        match first.filter(|name| !name.contains(' ')) {
            Some(file) => script += &format!("cat >{file} <<'END'\n{block}END\n"),
            None if kind == "sh" => script += block,
            None => {}
        }
    }
    script
}

fn sources(folder: &Path, all: &mut String) {
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            sources(&path, all);
        } else if !path.to_str().unwrap().contains("src/tests") {
            *all += &std::fs::read_to_string(path).unwrap();
        }
    }
}

#[test]
fn each_message_that_troubleshooting_quotes_is_in_the_source() {
    let words = |text: &str| -> String { text.chars().filter(|c| c.is_alphanumeric()).collect() };
    let (page, mut all) = (read("troubleshooting.md"), String::new());
    for folder in
        ["engine/src", "engine/capi/src", "engine/capi/mpi", "bench/src", "tools/src", "scripts"]
    {
        sources(&Path::new(ROOT).join(folder), &mut all);
    }
    let (all, own) = (words(&all), page.split("## From other programs").next().unwrap());
    let rows = own.lines().filter_map(|line| line.strip_prefix("| \"")?.split_once("\" |"));
    let parts: Vec<_> = rows.flat_map(|(message, _)| message.split('…')).collect();
    let missing: Vec<_> = parts.iter().filter(|part| !all.contains(&words(part))).collect();
    assert!(parts.len() > 30 && missing.is_empty(), "{missing:?}");
}
