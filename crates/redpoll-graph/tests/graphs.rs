//! Checks each algorithm's promises on random graphs, and runs closures on real threads.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Barrier, Mutex};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use redpoll_graph::{Error, Graph, Schedule, TaskGraph, TaskId, TaskKind};

/// Each task's inputs. They have lower numbers, unless `may_loop`.
fn inputs(may_loop: bool) -> impl Strategy<Value = Vec<Vec<TaskId>>> {
    let count = prop_oneof![20 => 0..4_usize, 1 => 17..40_usize];
    let task = count.prop_flat_map(|count| prop::collection::vec(any::<TaskId>(), count));
    prop::collection::vec(task, 1..80).prop_map(move |tasks| {
        let all = tasks.len() as TaskId;
        let cut = |(task, inputs): (TaskId, Vec<TaskId>)| {
            let below = if may_loop { all } else { task };
            inputs.iter().filter_map(|input| input.checked_rem(below)).collect()
        };
        (0..).zip(tasks).map(cut).collect()
    })
}

fn is_sorted(graph: &Graph, tasks: &[TaskId]) -> bool {
    let indices = graph.indices(tasks);
    let follows =
        |task: TaskId| graph.of(task).iter().all(|x| indices[*x as usize] < indices[task as usize]);
    tasks.len() == graph.len() && !indices.contains(&TaskId::MAX) && graph.ids().all(follows)
}

fn peak(graph: &Graph, tasks: &[TaskId]) -> usize {
    let alive = |done: usize| {
        let is_wanted =
            |task: &&TaskId| tasks[done..].iter().any(|later| graph.of(*later).contains(task));
        tasks[..done].iter().filter(is_wanted).count()
    };
    (0..tasks.len()).map(alive).max().unwrap_or(0)
}

fn mix(inputs: &[&u64]) -> u64 {
    inputs.iter().fold(1, |sum, input| sum.wrapping_mul(31).wrapping_add(**input))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn an_order_is_valid_and_knows_its_peak(inputs in inputs(false)) {
        let graph: Graph = inputs.into_iter().collect();
        let order = graph.order(&[]).unwrap();
        prop_assert!(is_sorted(&graph, &order.tasks));
        prop_assert_eq!(order.peak, peak(&graph, &order.tasks));
    }

    #[test]
    fn a_graph_is_sorted_or_shows_a_cycle(inputs in inputs(true)) {
        let graph: Graph = inputs.into_iter().collect();
        match graph.toposort() {
            Ok(tasks) => prop_assert!(is_sorted(&graph, &tasks)),
            Err(cycle) => {
                prop_assert!(cycle.0.len() > 1 && cycle.0.first() == cycle.0.last());
                prop_assert!(cycle.0.windows(2).all(|pair| graph.of(pair[0]).contains(&pair[1])));
                prop_assert_eq!(graph.order(&[]).unwrap_err(), cycle);
            }
        }
        let mut chained = graph.chains(|_, _| true).concat();
        chained.sort_unstable();
        prop_assert_eq!(chained, graph.ids().collect::<Vec<_>>());
    }

    #[test]
    fn new_plans_run_each_step_once_and_free_it_after_its_readers(
        inputs in inputs(false),
        traits in prop::collection::vec((0..6_u32, 0..30_u32, any::<usize>()), 80),
        width in 1..5_usize,
    ) {
        let graph: Graph = inputs.into_iter().collect();
        let kinds: Vec<_> = traits[..graph.len()].iter().map(|x| TaskKind::Layer(x.0)).collect();
        let outputs: Vec<_> = graph.ids().rev().step_by(3).collect();
        let mut schedule = Schedule::new(&graph, &outputs, &kinds).unwrap();
        let (mut running, mut alive, mut ran) = (Vec::new(), Vec::new(), Vec::new());
        while !schedule.is_finished() {
            while running.len() < width && let Some(step) = schedule.start() {
                running.push(step);
            }
            let (_, power, choice) = traits[ran.len()];
            let step = running.swap_remove(choice % running.len());
            prop_assert!(schedule.inputs(step).iter().all(|input| alive.contains(input)));
            alive.push(step);
            ran.push(schedule.tasks()[step as usize]);
            schedule.finish(step, Some(1 << power), |input| alive.retain(|other| *other != input));
        }
        ran.sort_unstable();
        prop_assert_eq!(ran, graph.cull(&outputs));
        prop_assert_eq!(alive.len(), outputs.len());
    }

    #[test]
    fn threads_run_just_what_is_needed_once(inputs in inputs(false), threads in 1..6_usize) {
        let (ran, mut expected) = (Mutex::new(Vec::new()), Vec::new());
        let mut graph = TaskGraph::new();
        for (task, inputs) in (0..).zip(&inputs) {
            expected.push(mix(&inputs.iter().map(|x| &expected[*x as usize]).collect::<Vec<_>>()));
            let ran = &ran;
            graph.add(task, inputs.clone(), move |inputs| {
                ran.lock().unwrap().push(task);
                Ok(mix(inputs))
            });
        }
        let outputs = [inputs.len() as TaskId - 1, inputs.len() as TaskId / 2];
        let results: Vec<_> = graph.run(&outputs, threads).unwrap().iter().map(|x| **x).collect();
        prop_assert_eq!(results, outputs.map(|output| expected[output as usize]));

        graph.cull(&outputs).unwrap();
        let (mut ran, mut left) = (ran.lock().unwrap().clone(), graph.order().unwrap());
        ran.sort_unstable();
        left.sort_unstable();
        prop_assert_eq!(ran, left);
    }
}

#[test]
fn a_long_chain_needs_no_stack() {
    let mut graph = TaskGraph::new();
    for task in (0..200_000_u32).rev() {
        graph.add(task, task.checked_sub(1), |inputs| Ok(inputs.first().map_or(0, |x| *x + 1)));
    }
    assert_eq!(*graph.run(&[199_999], 2).unwrap()[0], 199_999);
    assert!(graph.toposort().unwrap().is_sorted());
}

/// Decrements the counter when it is dropped.
struct CountedBlock<'a>(&'a AtomicUsize);

impl Drop for CountedBlock<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

#[test]
fn several_statistics_of_shared_blocks_hold_one_block() {
    let (alive, most, names) = (AtomicUsize::new(0), AtomicUsize::new(0), ["sum", "max", "min"]);
    let mut graph = TaskGraph::new();
    for i in 1..=60 {
        graph.add(("load", i), [], |_| {
            most.fetch_max(alive.fetch_add(1, SeqCst) + 1, SeqCst);
            Ok(Some(CountedBlock(&alive)))
        });
    }
    for name in names {
        (1..=60).for_each(|i| _ = graph.add((name, i), [("load", i)], |_| Ok(None)));
        graph.add((name, 0), (1..=60).map(|i| (name, i)), |_| Ok(None));
    }
    graph.run(&names.map(|name| (name, 0)), 1).unwrap();
    assert_eq!(most.load(SeqCst), 1);
}

#[test]
fn threads_run_side_by_side_and_free_what_they_have_used() {
    let (alive, most, barrier) = (AtomicUsize::new(0), AtomicUsize::new(0), Barrier::new(2));
    let mut graph = TaskGraph::new();
    for i in 0..200 {
        graph.add(("sum", i), [("load", i)], |_| Ok(None)).add(("load", i), [], |_| {
            most.fetch_max(alive.fetch_add(1, SeqCst) + 1, SeqCst);
            barrier.wait();
            Ok(Some(CountedBlock(&alive)))
        });
    }
    graph.run(&(0..200).map(|i| ("sum", i)).collect::<Vec<_>>(), 2).unwrap();
    assert_eq!((most.load(SeqCst), alive.load(SeqCst)), (2, 0));
}

#[test]
fn errors_name_their_tasks() {
    let mut graph = TaskGraph::new();
    graph.add("a", ["b", "c"], |_| Ok(0)).add("b", [], |_| Err("no data".into()));
    graph.add("c", ["a"], |_| Ok(0)).add("d", ["e"], |_| Ok(0)).add("f", ["b"], |_| panic!("oh"));
    let error = |key| graph.run(&[key], 3).unwrap_err().to_string();
    assert_eq!(error("a"), r#"the graph has a cycle: ["a", "c", "a"]"#);
    assert_eq!(error("f"), r#"task "b" failed: no data"#);
    assert_eq!(error("d"), r#"task "d" reads "e", which is not in the graph"#);
    assert!(matches!(graph.run(&["z"], 1), Err(Error::MissingOutput("z"))));
}

#[test]
#[should_panic(expected = "the task's own words")]
fn a_panic_reaches_the_caller() {
    let mut graph = TaskGraph::new();
    graph.add(0, [], |_| Ok(())).add(1, [], |_| panic!("the task's own words"));
    let _ = graph.run(&[0, 1], 2);
}
