//! What C programs can see is tested by C programs, in `tests/`.

/// `UPDATE_DOCS=1 cargo test -p spinwire-capi` writes it anew.
#[test]
fn the_header_is_what_the_source_gives() {
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs"));
    let mut text = Vec::new();
    builder.generate().unwrap().write(&mut text);
    // A core is shared here, since callbacks reach it too. To C that is no promise to leave it be.
    let mut text = String::from_utf8(text).unwrap().replace("struct spinwire_", "spinwire_");
    for handle in ["core", "job", "sender", "receiver"] {
        text = text.replace(&format!("const spinwire_{handle} *"), &format!("spinwire_{handle} *"));
    }
    let text = text.replace("typedef spinwire_", "typedef struct spinwire_");
    let path = root.join("include/spinwire.h");
    if std::env::var("UPDATE_DOCS").is_ok() {
        std::fs::write(&path, &text).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == text, "run this test with UPDATE_DOCS=1");
}
