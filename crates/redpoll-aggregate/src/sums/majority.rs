//! Adds each item to the total of the items that have its form, and picks the form that most have.

/// The most forms that get a total. An item of a further form is left out.
const MOST_FORMS: usize = 64;

/// An item that can be added to others of the same form.
pub(super) trait Summand {
    /// How it differs from `expected`, if the two can't be added.
    fn difference_from(&self, expected: &Self) -> Option<String>;
    /// Adds `other`, for which `difference_from` is `None`.
    fn add(&mut self, other: Self);
}

pub(super) struct Majority<T> {
    /// Each form's total, and the numbers of its items.
    forms: Vec<(T, Vec<usize>)>,
    left_out: Vec<(usize, String)>,
}

impl<T> Default for Majority<T> {
    fn default() -> Self {
        Self { forms: Vec::new(), left_out: Vec::new() }
    }
}

impl<T: Summand> Majority<T> {
    /// Adds the item with this `number`, or notes the error for which it is left out.
    pub(super) fn add(&mut self, number: usize, item: Result<T, String>) {
        let item = match item {
            Ok(item) => item,
            Err(why) => return self.left_out.push((number, why)),
        };
        match self.forms.iter().position(|(total, _)| item.difference_from(total).is_none()) {
            Some(form) => {
                self.forms[form].0.add(item);
                self.forms[form].1.push(number);
            }
            None if self.forms.len() < MOST_FORMS => self.forms.push((item, vec![number])),
            None => {
                let why = item.difference_from(&self.forms[0].0).unwrap_or_default();
                self.left_out.push((number, why));
            }
        }
    }

    /// The total of the commonest form, and each other item's number with why it is left out. In a
    /// tie, the form that came first wins.
    pub(super) fn finish(mut self) -> (Option<T>, Vec<(usize, String)>) {
        self.forms.sort_by_key(|(_, numbers)| std::cmp::Reverse(numbers.len()));
        let mut forms = self.forms.into_iter();
        let Some((total, _)) = forms.next() else { return (None, self.left_out) };
        for (other, numbers) in forms {
            let why = other.difference_from(&total).unwrap_or_default();
            self.left_out.extend(numbers.into_iter().map(|number| (number, why.clone())));
        }
        (Some(total), self.left_out)
    }
}
