//! A model's Markdown as HTML that runs nothing and fetches nothing. comrak parses, escapes and sanitises.

use comrak::nodes::{NodeCodeBlock, NodeValue};
use comrak::{Arena, Node, Options, format_html, parse_document};

/// comrak drops the addresses that run code. Others could start a program, or call this server's own routes.
const SCHEMES: [&str; 3] = ["http://", "https://", "mailto:"];

pub(super) fn to_html(text: &str) -> String {
    let mut options = Options::default();
    options.extension.table = true;
    options.extension.strikethrough = true;
    options.extension.tasklist = true;
    options.extension.autolink = true;
    options.extension.cjk_friendly_emphasis = true;
    options.extension.math_dollars = true;
    options.extension.math_dollars_block = true;
    options.render.hardbreaks = true;
    options.render.escape = true;

    let arena = Arena::new();
    let document = parse_document(&arena, text, &options);
    for node in document.descendants().collect::<Vec<_>>() {
        adapt(&arena, node);
    }
    let mut html = String::new();
    format_html(document, &options, &mut html).expect("a string takes any write");
    html
}

fn adapt<'a>(arena: &'a Arena<'a>, node: Node<'a>) {
    let code_block = |language, text: &str| NodeValue::CodeBlock(Box::new(NodeCodeBlock::fenced(language, text)));
    let adapted = match &node.data().value {
        NodeValue::Link(link) | NodeValue::Image(link) => {
            if node.first_child().is_none() {
                node.append(arena.alloc(NodeValue::Text(link.url.clone().into()).into()));
            }
            if !SCHEMES.iter().any(|scheme| link.url.to_ascii_lowercase().starts_with(scheme)) {
                node.children().collect::<Vec<_>>().into_iter().for_each(|child| node.insert_before(child));
                return node.detach();
            }
            NodeValue::Link(link.clone())
        }
        // A table's cell has no other way to break a line.
        NodeValue::HtmlInline(tag) if ["<br>", "<br/>", "<br />"].contains(&tag.as_str()) => {
            NodeValue::Raw("<br />".into())
        }
        NodeValue::HtmlBlock(block) => code_block("html", &block.literal),
        // Formulas stay as they were written. They are parsed so that their `_` and `*` do not become emphasis.
        NodeValue::MathBlock(block) => code_block("latex", &block.literal),
        NodeValue::Math(math) => {
            let fence = if math.display_math { "$$" } else { "$" };
            NodeValue::Text(format!("{fence}{}{fence}", math.literal).into())
        }
        _ => return,
    };
    node.data_mut().value = adapted;
}

#[cfg(test)]
mod tests {
    use super::to_html;

    fn assert_paragraphs(cases: &[(&str, &str)]) {
        for (text, html) in cases {
            assert_eq!(to_html(text), format!("<p>{html}</p>\n"));
        }
    }

    #[test]
    fn markup_stays_text() {
        assert_paragraphs(&[("a <b onclick=x>Vec<T>", "a &lt;b onclick=x&gt;Vec&lt;T&gt;")]);
        let block = "<pre><code class=\"language-html\">&lt;script&gt;\n  x()\n&lt;/script&gt;\n</code></pre>\n";
        assert_eq!(to_html("<script>\n  x()\n</script>\n"), block);
        assert_eq!(to_html("```\"><i>\n```"), "<pre><code class=\"language-&quot;&gt;&lt;i&gt;\"></code></pre>\n");
    }

    #[test]
    fn pictures_become_links_and_links_lead_only_to_the_web_or_mail() {
        assert_paragraphs(&[
            ("![cat](https://a.example/c.png)", "<a href=\"https://a.example/c.png\">cat</a>"),
            ("![](HTTP://a.example)", "<a href=\"HTTP://a.example\">HTTP://a.example</a>"),
            ("[*a* b](javascript:x()) [c](&#106;avascript:x()) [d](ms-settings:) [e](/status)", "<em>a</em> b c d e"),
            ("![](data:image/png;base64,AA) [![in](//a.example)](file:///a)", "data:image/png;base64,AA in"),
        ]);
    }

    #[test]
    fn formulas_prices_and_chinese_emphasis_survive() {
        assert_paragraphs(&[
            ("$a*b*c_1$ and $$x_1*y*z$$", "$a*b*c_1$ and $$x_1*y*z$$"),
            ("$5 or $10 in $HOME/$USER", "$5 or $10 in $HOME/$USER"),
            ("**注意：**这里", "<strong>注意：</strong>这里"),
            ("one\ntwo<br>three", "one<br />\ntwo<br />three"),
        ]);
        assert!(to_html("|a|\n|-|\n|b<br>![c](http://a.example) $d$|").contains("<td>b<br /><a href"));
    }

    #[test]
    fn deep_nesting_needs_no_deep_stack() {
        for (open, close) in [("> ", ""), ("- ", ""), ("*a ", " b*"), ("![a", "](x)"), ("![a", "](http://x)")] {
            let text = format!("{}x{}", open.repeat(20_000), close.repeat(20_000));
            assert!(to_html(&text).len() < 40 * text.len());
        }
    }
}
