//! Tests reading XML whose record element is named in the contract.

use crate::dialects::{check_under, contract, rows};
use crate::support::Ran;

const COLUMNS: &str = "{name: id, logicalType: integer}, {name: note, logicalType: string},
    {name: tags, items: {logicalType: string}},
    {name: price, properties: [{name: currency, logicalType: string}, {name: price, physicalType: 'decimal(5,2)'}]}";

fn check(content: impl AsRef<[u8]>) -> Ran {
    check_under(&contract(COLUMNS, &["recordElement: row"]), content)
}

#[test]
fn attributes_and_elements_are_columns() {
    let content = r#"<?xml version="1.0"?>
        <x:all xmlns:x="urn:x" xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" made="today"><x:page>
          <x:row id="1"><note> a &amp; &#233;<!-- c --><![CDATA[<b>]]></note><tags>p</tags><tags>q</tags></x:row>
          <row><id> 2 </id><note/><tags><tag>p</tag></tags><price currency="EUR">1.50</price></row>
          <row><field name="id">3</field><note xsi:nil="true"/><tags/></row>
        </x:page></x:all>"#;
    let expected =
        "1~ a & é<b>~[\"p\",\"q\"]~∅\n2~~[\"p\"]~{\"currency\":\"EUR\",\"price\":1.5}\n3~∅~[]~∅";
    assert_eq!(rows(check(content).hides("warning")), expected);
    let latin = b"<?xml version='1.0' encoding='ISO-8859-1'?><a><sent>1</sent><row id='1' note='\xe9'/></a>";
    assert_eq!(
        rows(check(latin).says("1 element outside the records")),
        "1~é~∅~∅"
    );
}

#[test]
fn nothing_is_lost_and_no_entity_is_expanded() {
    for (content, refusal) in [
        (
            "<!DOCTYPE a [<!ENTITY e 'x'>]><a><row><note>&e;</note></row></a>",
            "the XML has a DTD",
        ),
        (
            "<a>\n<row><note>&nbsp;</note></row></a>",
            "data:2  this line has an entity",
        ),
        ("<a><row note='&e;'/></a>", "has an entity"),
        (
            "<a><row id='1'/><row id='2'>",
            "it ends before its elements are closed",
        ),
        ("<a><row id='1'></a>", "its tags do not pair up"),
        ("<a><row id='1'><id>2</id></row></a>", "stands twice"),
        (
            "<a><row id='1'><nota>x</nota></row></a>",
            "did you mean `note`?",
        ),
        (
            "<a><row><note lang='en'>x</note></row></a>",
            "has attributes or elements in it",
        ),
        ("<a><row id='1'>loose</row></a>", "not in the contract"),
        (
            "<a><row id='1'/><Row id='2' note='x' tags='y'/></a>",
            "has the columns of a record, and another name",
        ),
        (
            "<a><day note='x'><row id='1'/></day></a>",
            "a value outside the records, and none in them",
        ),
        (
            "<a><row id='1'/><diffgr:before><row id='1'/></diffgr:before></a>",
            "earlier versions of its rows",
        ),
        ("<a><item id='1'/></a>", "no <row> element"),
        (
            &format!("<a>{}", "<b>".repeat(100)),
            "nest more than 64 deep",
        ),
    ] {
        check(content).exits(1).says(refusal);
    }
    check_under(&contract(COLUMNS, &[]), "<a><row id='1'/></a>")
        .exits(1)
        .says("`recordElement`");
}
