//! Tests the walks on expressions that are indices into a table.

use super::mentions::MentionFinder;
use super::reach::{reach, search_limit};
use super::reader::{ExprForm, ExprReader};
use crate::TaskId;

/// The items of the list under each index. An index beyond the table is a literal.
struct ListTable {
    lists: Vec<Vec<usize>>,
    is_interrupted: bool,
}

type ReadResult<T> = Result<T, &'static str>;

impl ExprReader<usize> for ListTable {
    type Error = &'static str;

    fn form(&self, expr: &usize) -> ReadResult<ExprForm<usize>> {
        Ok(if *expr < self.lists.len() { ExprForm::List } else { ExprForm::Literal })
    }
    fn find(&self, _: &usize) -> ReadResult<Option<TaskId>> {
        Ok(None)
    }
    fn has_key_type(&self, _: &usize) -> bool {
        true
    }
    fn has_other_keys(&self) -> bool {
        false
    }
    fn call_parts(&self, call: &usize) -> ReadResult<impl ExactSizeIterator<Item = usize>> {
        self.list_items(call)
    }
    fn list_items(&self, list: &usize) -> ReadResult<impl ExactSizeIterator<Item = usize>> {
        Ok(self.lists[*list].iter().copied())
    }
    fn dict_values(&self, dict: &usize) -> ReadResult<impl Iterator<Item = usize>> {
        self.list_items(dict)
    }
    fn container_items(&self, container: &usize) -> ReadResult<Vec<usize>> {
        Ok(self.list_items(container)?.collect())
    }
    fn node_inputs(&self, node: &usize) -> ReadResult<impl Iterator<Item = ReadResult<usize>>> {
        Ok(self.list_items(node)?.map(Ok))
    }
    fn address(&self, expr: &usize) -> usize {
        *expr
    }
    fn contains_itself(&self) -> &'static str {
        "loop"
    }
    fn check_interrupt(&self) -> ReadResult<()> {
        if self.is_interrupted { Err("interrupt") } else { Ok(()) }
    }
}

fn walk(lists: Vec<Vec<usize>>, is_interrupted: bool) -> ReadResult<()> {
    MentionFinder::new(&ListTable { lists, is_interrupted }).graph(&[0]).map(drop)
}

#[test]
fn a_loop_is_found_at_any_depth_but_a_shared_list_is_no_loop() {
    for length in 1..20 {
        for target in 0..length {
            let lists = (1..length).chain([target]).map(|next| vec![next]).collect();
            assert_eq!(walk(lists, false), Err("loop"));
        }
    }
    assert_eq!(walk(vec![vec![1, 1, 2], vec![2], vec![]], false), Ok(()));
}

#[test]
fn a_long_walk_can_be_interrupted() {
    assert_eq!(walk(vec![vec![1; 100_000]], true), Err("interrupt"));
}

#[test]
fn a_search_stops_at_its_limit() {
    // Each key's expression is the key below it, down to 0.
    let search = |limit| {
        let (reader, mut visits) = (ListTable { lists: Vec::new(), is_interrupted: false }, 0);
        let is_complete = reach(&reader, vec![5], limit, |key| {
            visits += 1;
            Ok(key.checked_sub(1))
        });
        (is_complete.unwrap(), visits)
    };
    assert_eq!([3, 5, 6].map(search), [(false, 3), (false, 5), (true, 6)]);
    assert_eq!((search_limit(640, 9), search_limit(640, 10)), (Some(10), None));
}
