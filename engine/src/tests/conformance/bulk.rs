//! Calls on the caller's own memory: pieces, replies that land there, and bulk.

use std::cell::RefCell;
use std::rc::Rc;

use super::calls::{COUNT, Chore, ECHO, WORK, ask, failure, no_chore, pair, plain};
use super::*;
use crate::SharedBuffer;
use crate::rpc::{BulkSlice, Bytes, Call, Context, Deferred, Failure, Invocation};

over! { [shm, storm, udp, verbs]:
    pieces_are_gathered_and_the_reply_is_scattered,
    every_kind_of_buffer_comes_back,
    a_handler_reads_and_writes_bulk_in_parts_beyond_the_memory_for_calls,
    bulk_is_the_callers_again_after_a_deadline,
}
over! { [shm, storm]: a_part_outside_the_bulk_touches_nothing }
over! { [shm]: a_part_that_has_moved_waits_for_its_callback, receives_that_pass_the_caches_keep_every_byte }

fn pieces_are_gathered_and_the_reply_is_scattered(over: Over) {
    pair(
        plain(over),
        |_| no_chore(),
        |core, peer| {
            for len in [0, 100, EAGER, EAGER + 1, LARGE] {
                let (request, mut inbox) = (pattern(1, len), vec![0; len + 1]);
                let ((head, body), (front, back)) =
                    (request.split_at(len / 100), inbox.split_at_mut(len / 3));
                assert_eq!(
                    core.call_vectored(peer, ECHO, &[head, &[], body], &mut [front, back])?,
                    len
                );
                assert!(inbox[..len] == request && inbox[len] == 0, "{len} bytes");
                let longer =
                    core.call_vectored(peer, ECHO, &[&request, &[1]], &mut [&mut inbox[..len]]);
                assert_eq!(failure(longer), (Failure::TooLarge, true));
            }
            Ok(())
        },
    );
}

fn every_kind_of_buffer_comes_back(over: Over) {
    let server = |core: &mut Core| {
        core.register(WORK, |request: Bytes, call: Call| call.reply(&request[..3]))?;
        core.register(COUNT, |request: Bytes, call: Call| call.reply(&request.repeat(2)))?;
        no_chore()
    };
    pair(plain(over), server, |core, peer| {
        let (bytes, mut buffer) = (pattern(1, LARGE), core.alloc(LARGE)?);
        let address = buffer.as_ptr();
        buffer.copy_from_slice(&bytes);
        // Each goes round often enough to find an RC connection, if there are any.
        for (procedure, len) in [(ECHO, LARGE), (WORK, 3)].repeat(3) {
            buffer = core.start_call(peer, procedure, buffer).wait(core).into_result()?;
            assert!(buffer.as_ptr() == address && *buffer == bytes[..len]);
            buffer.resize(LARGE)?;
        }
        assert!(buffer.resize(LARGE + 1).is_err() && *buffer == bytes);
        let longer = core.start_call(peer, COUNT, buffer).wait(core);
        assert!(longer.request.as_ptr() == address && *longer.buffer == bytes.repeat(2));
        let cancelled = core.start_call(peer, ECHO, longer.request).cancel(core);
        assert!(cancelled.buffer.as_ptr() == address && *cancelled.buffer == bytes);

        let shared = SharedBuffer::from(bytes.clone());
        let call = Invocation::shared(ECHO, shared.clone())
            .readable_shared(shared)
            .reply_into(cancelled.buffer);
        let answer = core.invoke(peer, call).wait(core);
        assert!(answer.result.is_ok() && answer.buffer.as_ptr() == address);
        assert!(answer.request.is_empty() && answer.bulk.is_empty());
        Ok(())
    });
}

/// Reads the whole bulk into `stored`, or writes it from there, in parts of growing length.
fn move_parts(
    call: Deferred,
    offset: usize,
    stored: Rc<RefCell<Vec<u8>>>,
    context: &mut Context<'_>,
) {
    let Some(bulk) = context.bulk(&call).filter(|bulk| offset < bulk.len) else {
        return context.reply(call, &offset.to_le_bytes());
    };
    let end = bulk.len.min(7 * offset + 5).min(offset + LARGE);
    let part =
        Buffer::from(stored.borrow().get(offset..end).map_or(vec![0; end - offset], Vec::from));
    let then = move |call, moved: Result<()>, part: Buffer, context: &mut Context<'_>| {
        if moved.is_err() {
            return context.fail(call, failure(moved).0);
        } else if !bulk.is_writable {
            let len = stored.borrow().len();
            stored.borrow_mut().splice(offset..end.min(len), part.iter().copied());
        }
        move_parts(call, end, stored, context);
    };
    match bulk.is_writable {
        true => context.write_bulk(call, offset, part, then),
        false => context.read_bulk(call, offset, part, then),
    }
}

pub(super) fn serve_bulk(core: &mut Core) -> Result<Rc<RefCell<Vec<u8>>>> {
    let stored = Rc::<RefCell<Vec<u8>>>::default();
    let own = stored.clone();
    let handler = move |_: Bytes, call: Call| {
        let (call, mut context) = call.defer();
        move_parts(call, 0, own.clone(), &mut context);
    };
    core.register(WORK, handler).map(|()| stored)
}

fn a_handler_reads_and_writes_bulk_in_parts_beyond_the_memory_for_calls(over: Over) {
    let config = Config::default().call_memory(64 << 10);
    pair(
        (over, config),
        |core| serve_bulk(core).and_then(|_| no_chore()),
        |core, peer| {
            let (bytes, mut back, mut reply) =
                (pattern(1, 3 * LARGE), vec![0; 3 * LARGE], Vec::new());
            core.call_with_bulk(peer, WORK, &[], BulkSlice::Readable(&bytes), &mut reply)?;
            core.call_with_bulk(
                peer,
                WORK,
                &[0; EAGER + 1],
                BulkSlice::Writable(&mut back),
                &mut reply,
            )?;
            assert!(back == bytes && reply == bytes.len().to_le_bytes());
            // The progress thread serves the parts.
            let call =
                core.invoke(peer, Invocation::new(WORK, Vec::new()).writable(vec![0; LARGE]));
            while !call.has_ended(core) {
                std::thread::sleep(Duration::from_millis(20));
            }
            assert!(*call.wait(core).bulk == bytes[..LARGE]);
            Ok(())
        },
    );
}

fn bulk_is_the_callers_again_after_a_deadline(over: Over) {
    pair(
        plain(over),
        |core| serve_bulk(core).and_then(|_| no_chore()),
        |core, peer| {
            let (mut bulk, mut reply) = (vec![1; 4 * LARGE], Vec::new());
            core.call_with_bulk(peer, WORK, &[], BulkSlice::Readable(&bulk), &mut reply)?;
            for round in 0..12 {
                let ended =
                    core.with_timeout(Duration::from_micros(round * round * round * 10), |core| {
                        let offered = if round % 2 == 0 {
                            BulkSlice::Writable(&mut bulk)
                        } else {
                            BulkSlice::Readable(&bulk)
                        };
                        core.call_with_bulk(peer, WORK, &[], offered, &mut reply)
                    });
                assert!(ended.is_ok() || failure(ended).0 == Failure::TimedOut);
                bulk.fill(2);
                ask(core, peer, ECHO, &[0; 20_000])?;
                assert!(!bulk.contains(&1));
                bulk.fill(1);
            }
            // Nothing was read after its call had ended.
            core.call_with_bulk(peer, WORK, &[], BulkSlice::Writable(&mut bulk), &mut reply)?;
            assert!(!bulk.contains(&2));
            Ok(())
        },
    );
}

fn a_part_outside_the_bulk_touches_nothing(over: Over) {
    let server = |core: &mut Core| {
        let handler = |request: Bytes, call: Call| {
            let (offset, (call, mut context)) =
                (usize::from_le_bytes((*request).try_into().unwrap()), call.defer());
            context.write_bulk(
                call,
                offset,
                Buffer::from(vec![1; 4]),
                |call, wrote, part, context| {
                    assert_eq!(*part, [1; 4]);
                    match wrote {
                        Ok(()) => context.reply(call, &[]),
                        failed => context.fail(call, failure(failed).0),
                    }
                },
            );
        };
        core.register(WORK, handler).and_then(|()| no_chore())
    };
    pair(plain(over), server, |core, peer| {
        let (mut bulk, reply) = ([0; 6], &mut Vec::new());
        let refused = (Failure::OutOfBounds, true);
        for offset in [3, usize::MAX].map(usize::to_le_bytes) {
            assert_eq!(
                failure(core.call_with_bulk(
                    peer,
                    WORK,
                    &offset,
                    BulkSlice::Writable(&mut bulk),
                    reply
                )),
                refused
            );
        }
        let offset = 2_usize.to_le_bytes();
        assert_eq!(
            failure(core.call_with_bulk(peer, WORK, &offset, BulkSlice::Readable(&bulk), reply)),
            refused
        );
        assert_eq!((failure(ask(core, peer, WORK, &offset)), bulk), (refused, [0; 6]));
        core.call_with_bulk(peer, WORK, &offset, BulkSlice::Writable(&mut bulk), reply)?;
        assert_eq!(bulk, [0, 0, 1, 1, 1, 1]);
        Ok(())
    });
}

fn a_part_that_has_moved_waits_for_its_callback(over: Over) {
    let server = |core: &mut Core| -> Result<Chore> {
        let has_begun = Rc::new(RefCell::new(false));
        let begun = has_begun.clone();
        core.register(WORK, move |_: Bytes, call: Call| {
            let (call, mut context) = call.defer();
            context.read_bulk(call, 0, Buffer::from(vec![0]), |call, _, part, context| {
                context.reply(call, &part)
            });
            begun.replace(true);
        })?;
        Ok(Box::new(move |core| {
            if has_begun.take() {
                let wait = |core: &mut Core| core.recv(Rank(0), Tag(1), &mut []);
                core.without_handlers(|core| core.with_timeout(Duration::from_secs(3), wait))
                    .unwrap_err();
            }
        }))
    };
    pair((over, Config::default().peer_timeout(Duration::from_secs(2))), server, |core, peer| {
        let mut reply = Vec::new();
        core.call_with_bulk(peer, WORK, &[], BulkSlice::Readable(&[7]), &mut reply)?;
        assert_eq!(reply, [7]);
        Ok(())
    });
}

/// A message, and the second round of calls, write to pages that have been touched: the service's vector, and each kind of reply.
fn receives_that_pass_the_caches_keep_every_byte(over: Over) {
    const LEN: usize = (32 << 20) + 4099;
    over.job(2, |core| {
        let (bytes, mut buffer) = (pattern(2, LEN), Buffer::from(vec![1; LEN]));
        if is_first(core) {
            // Pieces do not take a single copy.
            return core.send_vectored(Rank(1), Tag(0), &[&bytes[..7], &bytes[7..]]);
        }
        core.recv(Rank(0), Tag(0), &mut buffer).map(|_| assert!(*buffer == bytes))
    });
    pair(
        plain(over),
        |_| no_chore(),
        |core, peer| {
            let (bytes, mut vector, mut slice) =
                (pattern(1, LEN + 1), Vec::new(), vec![0; LEN + 2]);
            for request in [&bytes[..LEN], &bytes[1..]] {
                core.call(peer, ECHO, request, &mut vector)?;
                core.call_vectored(peer, ECHO, &[request], &mut [&mut slice[1..]])?;
                assert!(vector == request && slice[1..=LEN] == *request);
                assert_eq!([slice[0], slice[LEN + 1]], [0, 0]);
            }
            Ok(())
        },
    );
}
