use proptest::prelude::*;

use super::*;

const MIB: u64 = 1 << 20;

/// A cache whose pieces are their own ranges, and all that it has fetched.
#[derive(Default)]
struct Trial {
    cache: RangeCache<Range<u64>>,
    fetched: Vec<Range<u64>>,
}

impl Trial {
    fn read(&mut self, file: (usize, u64), wanted: Range<u64>) {
        let pieces = self.cache.read(file, wanted.clone(), |range| {
            assert!(range.start < range.end && range.end <= file.1);
            self.fetched.push(range.clone());
            range
        });
        assert!(pieces.iter().all(|(offset, range)| *offset == range.start));
        assert!(pieces.windows(2).all(|pair| pair[0].1.end == pair[1].1.start));
        assert!(pieces[0].1.contains(&wanted.start));
        assert!(pieces[pieces.len() - 1].1.contains(&(wanted.end - 1)));
        assert!(self.cache.held <= MAX_HELD);
    }

    fn bytes(&self) -> u64 {
        self.fetched.iter().map(|range| range.end - range.start).sum()
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        cases: 64,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_read_is_covered(reads in prop::collection::vec((0..3usize, any::<bool>(), 0..200 * MIB, 0..24u32), 1..200)) {
        let mut trial = Trial::default();
        let mut ends = [0; 3];
        let len = 200 * MIB;
        for (file, follows, offset, bits) in reads {
            let start = if follows { ends[file] % len } else { offset };
            ends[file] = (start + (1 << bits)).min(len);
            trial.read((file, len), start..ends[file]);
        }
    }
}

#[test]
fn threads_that_take_turns_fetch_each_byte_once() {
    let job = 8 * MIB;
    let chunk = MIB / 4;
    let len = 1024 * MIB;
    for threads in [1, 2, 8] {
        let mut trial = Trial::default();
        for round in (0..len).step_by((threads * job) as usize) {
            for within in (0..job).step_by(chunk as usize) {
                for start in (0..threads).map(|thread| round + thread * job + within) {
                    trial.read((0, len), start..start + chunk);
                }
            }
        }
        assert!(trial.bytes() <= len + len / 50, "{threads}: {}", trial.bytes());
        assert!(trial.fetched.len() as u64 <= len / MIB, "{threads}: {}", trial.fetched.len());
    }
}

#[test]
fn many_ranks_share_the_room() {
    let chunk = 16 << 10;
    let len = 16 * MIB;
    for ranks in [8, 64] {
        let mut trial = Trial::default();
        for start in (0..len).step_by(chunk as usize) {
            (0..ranks).for_each(|rank| trial.read((rank, len), start..start + chunk));
        }
        let all = ranks as u64 * len;
        assert!(trial.bytes() <= all + all / 20, "{ranks}: {}", trial.bytes());
    }
}

#[test]
fn a_long_run_is_fetched_ahead_and_scattered_reads_are_not() {
    let mut trial = Trial::default();
    let file = (0, 10_000 * MIB);
    (0..64).for_each(|at| trial.read(file, at * MIB..(at + 1) * MIB));
    let ahead = trial.fetched.iter().filter(|range| range.start >= 64 * MIB);
    assert!(ahead.count() >= 4);

    trial.fetched.clear();
    (20..120).for_each(|at| trial.read(file, at * 10 * MIB..at * 10 * MIB + 12));
    assert_eq!(trial.bytes(), 100 * (12 + MARGIN));
}

#[test]
fn runs_side_by_side_do_not_evict_each_other() {
    let mut trial = Trial::default();
    let chunk = MIB / 4;
    let len = 200 * MIB;
    for within in (0..len).step_by(chunk as usize) {
        (0..4)
            .for_each(|at| trial.read((0, 4 * len), at * len + within..at * len + within + chunk));
    }
    assert!(trial.bytes() <= 4 * len + 4 * MAX_AHEAD, "{}", trial.bytes());
}

#[test]
fn what_is_expected_is_fetched_and_no_more() {
    let mut trial = Trial::default();
    let file = (0, 10_000 * MIB);
    for start in (0..50).map(|turn| turn * 100 * MIB) {
        trial.cache.expect(file, start..start + 15 * MIB, |range| range);
        (0..15).for_each(|at| trial.read(file, start + at * MIB..start + (at + 1) * MIB));
    }
    assert_eq!(trial.bytes(), 0);
}

#[test]
fn what_is_expected_stays_until_it_is_read_and_not_long_after() {
    let mut trial = Trial::default();
    let file = (0, 10_000 * MIB);
    let piece = |at: u64| at * MIB..(at + 1) * MIB;
    (0..50).for_each(|at| trial.cache.expect(file, piece(at), |range| range));
    (0..50).for_each(|at| trial.read(file, piece(at)));
    for at in 50..200 {
        trial.cache.expect(file, piece(at), |range| range);
        trial.read(file, piece(at));
        assert!(trial.cache.held <= MAX_HELD_IN_PASSING);
    }
    assert_eq!(trial.bytes(), 0);
}
