//! A message that no 32-bit length or offset can describe.

use spinwire::{Config, Rank, Tag};

#[test]
#[ignore = "needs 5 GiB; slow"]
fn a_message_beyond_4_gib_arrives_intact() {
    // An odd length, so that an offset which wraps round lands on other bytes.
    let mut part = vec![0; (1 << 20) + 1];
    fastrand::Rng::with_seed(1).fill(&mut part);
    let job = spinwire::run(Config::default().cores(2), |core| {
        if core.rank() == Rank(0) {
            return core.send_vectored(Rank(1), Tag(0), &vec![&part[..]; 4100]);
        }
        let (status, buffer) = core.recv_alloc(Rank(0), Tag(0))?;
        assert_eq!((status.len, buffer.len()), (4100 * part.len(), 4100 * part.len()));
        assert!(buffer.chunks(part.len()).all(|chunk| chunk == part));
        Ok(())
    });
    job.unwrap();
}
