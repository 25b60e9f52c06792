//! Breaks streamed text into lines between words. Code blocks keep their lines, so that they can be copied.

use unicode_width::UnicodeWidthChar;

const TAB_COLUMNS: usize = 8;

#[derive(Default)]
pub struct Wrapper {
    /// Columns used on this line, or more if the terminal has had to break it.
    column: usize,
    /// The spaces and the word after them, held back until it is known which line they go on.
    held: String,
    held_columns: usize,
    is_long_word: bool,
    in_code: bool,
}

impl Wrapper {
    /// What can be shown now, on a terminal this wide.
    pub fn push(&mut self, text: &str, columns: usize) -> String {
        let mut shown = String::new();
        for letter in text.chars() {
            let width = if letter == '\t' { TAB_COLUMNS } else { letter.width().unwrap_or(0) };
            let ends_word = letter.is_whitespace() && self.held.ends_with(|last: char| !last.is_whitespace());
            // Scripts with wide letters have no spaces, and break anywhere.
            if ends_word || letter == '\n' || width == 2 {
                shown += &self.flush(columns);
            }
            if letter == '\n' {
                shown.push(letter);
                (self.column, self.is_long_word) = (0, false);
            } else {
                self.held.push(letter);
                self.held_columns += width;
                // A word that no line can hold is left to the terminal.
                self.is_long_word = !letter.is_whitespace() && (self.is_long_word || self.held_columns >= columns);
            }
            if self.is_long_word {
                shown += &std::mem::take(&mut self.held);
                self.column += std::mem::take(&mut self.held_columns);
            }
        }
        shown
    }

    fn flush(&mut self, columns: usize) -> String {
        let (held, width) = (std::mem::take(&mut self.held), std::mem::take(&mut self.held_columns));
        let word = held.trim_start();
        self.in_code ^= self.column == 0 && word.starts_with("```");
        if self.in_code || word.is_empty() || self.column % columns + width < columns {
            self.column += width;
            return held;
        }
        self.column = word.chars().filter_map(char::width).sum();
        format!("\n{word}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_break_between_words_but_not_in_code_however_the_text_is_cut() {
        for (text, wrapped) in [
            ("one two three four\n  five  six", "one two\nthree four\n  five  six"),
            ("```\nlet one = two + three;\n```\none two three", "```\nlet one = two + three;\n```\none two\nthree"),
            ("一二三四五六七", "一二三四五\n六七"),
            ("at https://a.example/long/path", "at https://a.example/long/path"),
        ] {
            for letters in [1, 3, 100] {
                let mut wrapper = Wrapper::default();
                let pieces = text.chars().collect::<Vec<_>>();
                let shown: String =
                    pieces.chunks(letters).map(|piece| wrapper.push(&String::from_iter(piece), 12)).collect();
                assert_eq!(shown + &wrapper.push("\n", 12), format!("{wrapped}\n"));
            }
        }
    }
}
