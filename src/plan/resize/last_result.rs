//! Replicas are judged one after another, and mostly ask the same questions.

use std::cell::RefCell;

/// The last answer. Its copies share their parts, which saves memory as well as time.
pub struct LastResult<Question, Answer>(RefCell<Option<(Question, Answer)>>);

impl<Question: PartialEq, Answer: Clone> LastResult<Question, Answer> {
    /// `question` must hold everything about the pod that `work_out` reads.
    pub fn or(&self, question: Question, work_out: impl FnOnce() -> Answer) -> Answer {
        if let Some((_, answer)) = self.0.borrow().as_ref().filter(|(asked, _)| *asked == question) {
            return answer.clone();
        }
        let answer = work_out();
        self.0.replace(Some((question, answer.clone())));
        answer
    }
}

impl<Question, Answer> Default for LastResult<Question, Answer> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}
