use super::chains::STEPS;
use super::*;

impl Named for u64 {
    fn name(&self) -> usize {
        *self as usize % 100
    }
}

fn accepts(selector: Selector, envelope: Envelope) -> bool {
    selector.source.is_none_or(|source| source == envelope.source)
        && (selector.tag ^ envelope.tag) & !selector.ignore == 0
}

/// The model is two plain lists, searched from the front.
#[test]
fn matches_as_a_search_in_order_would() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        // Some runs have more shapes than there are indexes, and some let one side pile up.
        let (masks, receive_share) = (random.u64(1..=16), random.u8(30..70));
        let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
        let (mut receives, mut messages) = (Vec::<(Selector, u64)>::new(), Vec::<(Envelope, u64)>::new());
        for id in 0..1000 {
            let envelope =
                Envelope { source: Peer(random.u64(0..3)), tag: random.u64(0..16).rotate_right(2) };
            let source = random.bool().then_some(envelope.source);
            let selector =
                Selector { source, tag: envelope.tag, ignore: random.u64(0..masks).rotate_right(2) };
            match random.u8(0..100) {
                1..5 => {
                    let name = random.usize(0..100);
                    let expected = receives.iter().position(|(_, id)| id.name() == name);
                    let found = posted.find_named(name).map(|position| posted.remove(position));
                    assert_eq!(found, expected.map(|at| receives.remove(at).1), "seed {seed}");
                }
                0 => {
                    let (source, is_named) = (Some(envelope.source), posted.names(envelope.source));
                    let cancelled = posted.naming(envelope.source);
                    assert_eq!(is_named, !cancelled.is_empty());
                    let ids: Vec<_> = cancelled.into_iter().map(|position| posted.remove(position)).collect();
                    let expected = receives.extract_if(.., |(selector, _)| selector.source == source);
                    assert_eq!(ids, expected.map(|(_, id)| id).collect::<Vec<_>>(), "seed {seed}");
                }
                roll if roll < receive_share => {
                    let expected = messages.iter().position(|&(envelope, _)| accepts(selector, envelope));
                    let found = unexpected.find(selector).map(|(slot, _)| slot);
                    let found = found.map(|slot| unexpected.remove(slot).1);
                    assert_eq!(found, expected.map(|at| messages.remove(at).1), "seed {seed}");
                    if found.is_none() {
                        posted.push(selector, id);
                        receives.push((selector, id));
                    }
                }
                _ => {
                    let expected = receives.iter().position(|&(selector, _)| accepts(selector, envelope));
                    let found = take(&mut posted, envelope);
                    assert_eq!(found, expected.map(|at| receives.remove(at).1), "seed {seed}");
                    if found.is_none() {
                        unexpected.push(envelope, id);
                        messages.push((envelope, id));
                    }
                }
            }
        }
    }
}

/// The steps for each entry, when `count` wait on each side and are matched newest first.
fn steps_per_match(count: u64) -> usize {
    let envelope = |tag| Envelope { source: Peer(1 + tag % 7), tag };
    // As an MPI posts them: protocol bits are ignored, and some name no source.
    let selector =
        |tag| Selector { source: (tag % 2 == 0).then_some(envelope(tag).source), tag, ignore: 3 << 60 };
    let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
    STEPS.set(0);
    for tag in 0..count {
        posted.push(selector(tag), tag);
        unexpected.push(envelope(tag), tag);
    }
    for tag in (0..count).rev() {
        let (receive, message) =
            (posted.find(envelope(tag)).unwrap().0, unexpected.find(selector(tag)).unwrap().0);
        assert_eq!((posted.remove(receive), unexpected.remove(message).1), (tag, tag));
    }
    STEPS.get().div_ceil(count as usize)
}

#[test]
fn a_match_costs_the_same_among_ten_thousand_as_among_ten() {
    assert_eq!(steps_per_match(10_000), steps_per_match(10));
    assert!((1..=10).contains(&steps_per_match(10_000)));
}

#[test]
fn messages_in_the_order_of_their_receives_need_no_hashing() {
    let mut posted = Posted::default();
    STEPS.set(0);
    (0..100).for_each(|tag| posted.push(Selector { source: None, tag, ignore: 0 }, tag));
    for tag in 0..100 {
        assert_eq!(take(&mut posted, Envelope { source: Peer(1), tag }), Some(tag));
    }
    assert_eq!(STEPS.get(), 0);
}

fn take<T: Named>(posted: &mut Posted<T>, envelope: Envelope) -> Option<T> {
    let (position, _) = posted.find(envelope)?;
    Some(posted.remove(position))
}
