"""How each kind of written form is read. A case is a line of `written ⇒ spoken`, where case does not count."""

import re

import pytest

from stages.speech.normalizer.patterns import RULES
from stages.speech.normalizer.say_as import say_as
from stages.speech.sentences import SentenceSplitter, read
from tests.support.paths import ROOT

SIGNS_OF_MONEY = """
Your balance is $-12. ⇒ your balance is minus twelve dollars
It is -$12.50 or −€3 ⇒ it is minus twelve dollars and fifty cents or minus three euros
£-0.50 or $ -12 or -12 € ⇒ minus fifty pence or minus twelve dollars or minus twelve euros
It is - $12 or $ - 3 ⇒ it is minus twelve dollars or minus three dollars
$-2bn or -$3.5 million ⇒ minus two billion dollars or minus three point five million dollars
USD -40 or $(12) or +$5 ⇒ minus forty U S dollars or minus twelve dollars or plus five dollars
x=-5 or -.5 or -1990 ⇒ X equals minus five or minus point five or minus one thousand nine hundred ninety
"""
SCALES_OF_MONEY = """
$10 Million ⇒ ten million dollars
$3b ⇒ three billion dollars
£2.5BN or $4MM or €3 bn ⇒ two point five billion pounds or four million dollars or three billion euros
$1-2 billion or $5k-$10k ⇒ one to two billion dollars or five thousand to ten thousand dollars
$5 to $10 million ⇒ five to ten million dollars
$5 to 10 million ⇒ five to ten million dollars
$10 million dollars ⇒ ten million dollars
$10 million/year ⇒ ten million dollars per year
a $10 million deal for a $5 bill ⇒ a ten million dollar deal for a five dollar bill
a $5 million-a-year job ⇒ a five million dollar a year job
USD 5m or 5 million EUR ⇒ five million U S dollars or five million euros
₹5 crore or Rs. 500 or A$20 ⇒ five crore rupees or five hundred rupees or twenty Australian dollars
27,50 € ⇒ twenty seven euros and fifty cents
€1.200,05 ⇒ one thousand two hundred euros and five cents
$.50 or 50p ⇒ fifty cents or fifty pence
$5 million-$6 million ⇒ five million to six million dollars
$20 t-shirts ⇒ twenty dollars T shirts
"""
ROMAN_NUMERALS = """
Start IV fluids now. ⇒ start I V fluids now
Then Charles V ruled. ⇒ then Charles the fifth ruled
CHAPTER XLII ⇒ chapter forty two
vol. II ⇒ volume two
Give Henry IV fluids ⇒ give Henry I V fluids
Stage IV cancer ⇒ stage four cancer
Henry VIII's wives ⇒ Henry the eighth's wives
Queen Elizabeth I was tall ⇒ Queen Elizabeth the first was tall
Tell Charles I was here ⇒ tell Charles I was here
Malcolm X met Henry V. Smith ⇒ Malcolm X met Henry V Smith
John Smith III saw Rocky II ⇒ John Smith the third saw Rocky two
Super Bowl LVIII ⇒ Super Bowl fifty eight
the book I read in World War I ⇒ the book I read in World War one
Appendix C in size XL on a CD ⇒ appendix C in size X L on a C D
in MCMXCIV ⇒ in nineteen ninety four
see (ii) and (iv) on pp. xii-xiv ⇒ see two and four on pages twelve to fourteen
the XIXth century ⇒ the nineteenth century
Chapter Ⅻ of Henry Ⅷ ⇒ chapter twelve of Henry the eighth
chapters IV and V ⇒ chapters four and five
IV. The End ⇒ four the end
a Phase II/III trial in Book XL ⇒ a phase two three trial in book forty
I. M. Pei ⇒ I M Pei
"""
ANGLE_BRACKETS = """
Press <Enter> to go on. ⇒ press Enter to go on
Hit <Del> or <Ctrl>+<C> or <A> now ⇒ hit Del or control plus C or A now
copy <source> to <your name here> ⇒ copy source to your name here
<time> is up ⇒ time is up
a List<String> and the `<div>` element ⇒ a List String and the div element
if a<b and c>d ⇒ if a less than B and C greater than D
<jo@example.com> or <https://example.com> ⇒ jo at example dot com or example dot com
<B>bold</B> and <i> slanted</i> <details open>words</details> ⇒ bold and slanted words
<style>p {color: red}</style><!-- a > b --><img src="a.png" alt="Two cats"> ⇒ two cats
<speak>Hi<break time="2s"/>there</speak> ⇒ hi there
a[0] and items[3] and 5[2] ⇒ a zero and items three and five two
[sic](1990) ⇒ sic nineteen ninety
C:\\Users ⇒ C backslash Users
"""
FORMULAS = r"""
So $x = 2$ here. ⇒ so X equals two here
$\frac{1}{2}$ ⇒ one half
$2\frac{1}{2}$ or \frac{3}{4} ⇒ two and a half or three quarters
$$E = mc^2$$ ⇒ E equals M C squared
\(a^2 + b^3\) ⇒ A squared plus B cubed
\[ \sqrt{x+1} - 3 \] ⇒ the square root of X plus one end of root minus three
$2x - 1$, then $-3$ ⇒ two X minus one then minus three
$x_1 \leq 10^{-3}$ ⇒ X sub one is less than or equal to ten to the power of minus three
$\frac{a+b}{c}$ ⇒ A plus B all over C
$\sum_{i=1}^{n} i$ ⇒ the sum from I equals one to N of I
$\lim_{x \to 0} f(x)$ ⇒ the limit as X approaches zero of F of X
$e^{i\pi} + 1$ ⇒ E to the power of I pi end of power plus one
the $n$th $\alpha$-helix at $90^\circ$ ⇒ the nth alpha helix at ninety degrees
$5 \text{ km}$ for $\$5$ ⇒ five kilometers for five dollars
$5\,000$ times $area$ ⇒ five thousand times area
$\unknown{7}$ ⇒ unknown seven
$5 + $3 = $8 ⇒ five dollars plus three dollars equals eight dollars
$5 or 6$ or \$7 ⇒ five dollars or six dollars or seven dollars
$HOME/$USER ⇒ dollar home dollar user
"""
EXPONENTS = """
10⁶ cells ⇒ ten to the sixth cells
2<sup>3</sup> ⇒ two to the third
10⁻³ or 10<sup>-6</sup> ⇒ ten to the power of minus three or ten to the power of minus six
3 × 10⁸ m/s ⇒ three times ten to the eighth meters per second
x² + y³ + 2ⁿ ⇒ X squared plus Y cubed plus two to the power of N
5 m² at 9.8 m/s² ⇒ five square meters at nine point eight meters per second squared
H₂O and CO<sub>2</sub> and Ca²⁺ ⇒ H two O and C O two and Ca two plus
the 1<sup>st</sup> ¹⁄₂ ⇒ the first one half
2ˣ or 2<sup class="a">3</sup> ⇒ two to the power of X or two to the third
6.02e23 ⇒ six point zero two times ten to the twenty third
101₂ or ①② ⇒ one hundred one sub two or one two
"""
NUMBERS_AND_SIGNS = """
1 000 000 ⇒ one million
1 1/2 tsp ⇒ one and a half teaspoons
2**8 ⇒ two to the power of eight
30s later ⇒ thirty seconds later
₩5000 ⇒ five thousand won
5 → 10 ⇒ five to ten
10\u202f000 km or 1,00,000 or 1'000 ⇒ ten thousand kilometers or one hundred thousand or one thousand
999 999 or 101 102 ⇒ nine hundred ninety nine thousand nine hundred ninety nine or one hundred one one hundred two
6' 2" or 5★ or № 5 or 1-2-3 ⇒ six feet two inches or five stars or number five or one two three
5 ✕ 3 ↗ 20 in 30s of play ⇒ five times three up twenty in thirty seconds of play
Press → to read more → ⇒ press right arrow to read more
On May 5 300 came ⇒ on May fifth three hundred came
rooms 101 102 ⇒ rooms one hundred one one hundred two
+44 20 7946 0958 ⇒ plus four four two zero seven nine four six zero nine five eight
ISBN 0-521-36395-X ⇒ I S B N zero five two one three six three nine five X
2 ¾ cups or 1-1/2 in. of it or 1/2 tsp ⇒ two and three quarters cups or one and a half inches of it or one half teaspoon
2 ** 8 or x**2 or 2*3*4 ⇒ two to the power of eight or X squared or two times three times four
in her 30s in the '90s ⇒ in her thirties in the nineties
wait 30s or 1h30m ⇒ wait thirty seconds or one hour thirty minutes
5m ago 5m users stood 5m away ⇒ five minutes ago five million users stood five meters away
₽100 or ₿0.5 ⇒ one hundred rubles or zero point five bitcoin
5->10 or ↑5% or © 2020 ⇒ five to ten or up five percent or copyright twenty twenty
5'10" or a 12" pan ⇒ five feet ten inches or a twelve inch pan
He said "buy 12" twice ⇒ he said buy twelve twice
40°26′N ⇒ forty degrees twenty six minutes north
1938 - 1968 or 1990-95 ⇒ nineteen thirty eight to nineteen sixty eight or nineteen ninety to ninety five
10-3=7 or 3 - 10 = -7 ⇒ ten minus three equals seven or three minus ten equals minus seven
4/5 stars on 3/14 ⇒ four out of five stars on March fourteenth
John 3:16-18 at a ratio of 1:20 ⇒ John three sixteen to eighteen at a ratio of one to twenty
5 mg/dL in 500 sq ft ⇒ five milligrams per deciliter in five hundred square feet
seat 12L has 5 in the box ⇒ seat twelve L has five in the box
1,5 kg or 0x1F ⇒ one comma five kilograms or zero X one F
2024-13-45 ⇒ two zero two four one three four five
Δx ∮ ⇒ delta X contour integral
"""
FORMS_WITH_TWO_MEANINGS = """
an iPhone 5s or an iPhone 10s. ⇒ an i Phone five S or an i Phone ten S
Count by 5s and 10s, in size 9s ⇒ count by five S and tens in size nine S
all 1s and 0s ⇒ all one S and zero S
the B-52s and AK-47s ⇒ the B fifty twos and A K forty sevens
Wait 5s or 8s, as it took 2.5s ⇒ wait five seconds or eight seconds as it took two point five seconds
Timeout: 5s, then 3s later, or 2m 5s ⇒ timeout five seconds then three seconds later or two minutes five seconds
Schedule 13g and eq. 3h on a 4g network ⇒ schedule thirteen G and equation three H on a four G network
18k gold for a 5k run by 5k people ⇒ eighteen K gold for a five K run by five thousand people
5 m people or 3 bn people ⇒ five million people or three billion people
I give it 4/5. ⇒ I give it four out of five
A solid 4/5 from me. Plot: 9/10 ⇒ a solid four out of five from me plot nine out of ten
10/10 would read, or 4.5/5 ⇒ ten out of ten would read or four point five out of five
Updated 4/5 ⇒ updated four slash five
Posted 3/4, closes 9/10 ⇒ posted three slash four closes nine slash ten
Deadline: 1/2. Open from 4/5 through 6/10 ⇒ deadline one slash two open from four slash five through six slash ten
She passed 4/5 and added 1/2 cup ⇒ she passed four slash five and added one half cup
It is staffed 24/7 after 9/11. Speed: 9/10 ⇒ it is staffed twenty four seven after nine eleven speed nine out of ten
Away from 4/5 to 6/10 ⇒ away from four slash five to six slash ten
Add from 1/2 to 3/4 cup ⇒ add from one half to three quarters cup
We updated 4/5 of the files, rated 4/5 ⇒ we updated four fifths of the files rated four out of five
He scored 4/5 of the goals ⇒ he scored four fifths of the goals
2/5 cup, as 1/5 + 1/5 = 2/5 ⇒ two fifths cup as one fifth plus one fifth equals two fifths
Page 2/10 of Route 1/9 in 3/4 time ⇒ page two of ten of route one slash nine in three four time
Net income was ($300). ⇒ net income was minus three hundred dollars
It fell to ($1.2 million) from ($3M) ⇒ it fell to minus one point two million dollars from minus three million dollars
Growth was (5%), and cash was (1,200) ⇒ growth was minus five percent and cash was minus one thousand two hundred
Net income ($300) ⇒ net income three hundred dollars in parentheses
Q3: ($5 million) ⇒ Q three five million dollars in parentheses
The ticket ($300) cost £200 ($260) ⇒ the ticket three hundred dollars cost two hundred pounds two hundred sixty dollars
The aims are (1) speed, as in (1984) ⇒ the aims are one speed as in nineteen eighty four
a Nokia 3310s took 100s ⇒ a Nokia three thousand three hundred ten S took one hundred seconds
Take the 2s in 100s of games ⇒ take the two S in hundreds of games
£3 10s or £3 10s 6d ⇒ three pounds ten shillings or three pounds ten shillings six pence
1/10 the size ⇒ one tenth the size
See Matt. 5:3 at 1430 hrs ⇒ see Matt five three at fourteen thirty hours
1-800-FLOWERS ⇒ one eight zero zero flowers
"""
CAPITALS_AND_SOUNDS = """
DON'T MOVE! ⇒ don't move
WHO’S THERE? ⇒ who's there
Shh! ⇒ shh
W-we’ve ⇒ wuh we've
I CAN'T SEE IT ⇒ I can't see it
GET THE DOG OUT AND HELP US ⇒ get the dog out and help us
THE FBI AND THE US ARMY ⇒ the F B I and the U S army
the WHO's report on IT ⇒ the W H O's report on I T
Psst, hmmm, BRRR, Mm-hmm, tsk-tsk ⇒ psst hmmm brrr mhm tsk tsk
b-b-but I-I c-can't, t-the N-NO ⇒ buh buh but I I kuh can't thuh the nuh no
Hmph, GET 'EM ⇒ hmph get em
W— what? Wh— ⇒ wuh what wuh
a T-shirt on D-Day ⇒ a T shirt on D Day
"""
CASES = [
    line.split(" ⇒ ")
    for kind in (
        *(SIGNS_OF_MONEY, SCALES_OF_MONEY, ROMAN_NUMERALS, ANGLE_BRACKETS),
        *(FORMULAS, EXPONENTS, NUMBERS_AND_SIGNS, FORMS_WITH_TWO_MEANINGS, CAPITALS_AND_SOUNDS),
    )
    for line in kind.strip().splitlines()
]
# A bar stands for the end of a sentence.
FULL_STOPS = {
    "He lives on Elm St. Nobody knows.": "He lives on Elm street | Nobody knows",
    "Try 12 Oak Dr. Tom lives there.": "Try twelve Oak drive | Tom lives there",
    "He left Baker St. Holmes followed.": "He left Baker street | Holmes followed",
    "Turn on 5th Ave. Cars wait.": "Turn on fifth avenue | Cars wait",
    "See Mount St. Helens in the Wall St. Journal.": "See mount saint Helens in the Wall street Journal",
    "On Monday Dr. Smith met Maj. Gen. Lee.": "On Monday doctor Smith met major general Lee",
    "Call the Dr. He knows.": "Call the doctor | He knows",
    "It is Acme Inc. Everyone knows.": "It is Acme incorporated | Everyone knows",
    "We left at 5 p.m. John stayed to 6 p.m. Monday.": "We left at five P M | John stayed to six P M Monday",
    "Buy 15 lbs. of hay, or 5 lbs. Horses eat.": "Buy fifteen pounds of hay or five pounds | Horses eat",
    "Prices rose in the U.K. Wages in the U.S. Army fell.": "Prices rose in the U K | Wages in the U S Army fell",
    "Take vitamin C. Doctors agree.": "Take vitamin C | Doctors agree",
    "It was Louis XIV. Paris wept.": "It was Louis the fourteenth | Paris wept",
    "See Roe v. Wade, c. 1973.": "See Roe versus Wade circa nineteen seventy three",
    "He said so.¹ We left.": "He said so | We left",
}


def spoken(sentences, between=" "):
    return between.join(" ".join(word.spoken for word in sentence.words) for sentence in sentences)


@pytest.mark.parametrize(("written", "right"), CASES)
def test_spoken_form(written, right):
    assert spoken(read(written)).lower() == right.lower()


@pytest.mark.parametrize(("written", "right"), FULL_STOPS.items())
def test_a_full_stop_after_an_abbreviation(written, right):
    assert spoken(read(written), " | ").lower() == right.lower()


def test_words_keep_their_written_forms():
    text = r"Press <Enter>: $10 Million, 1 000 000 or 1 1/2 tsp, 2<sup>3</sup> if $x = \frac{1}{2}$."
    assert [(word.written, word.spoken) for sentence in read(text) for word in sentence.words] == [
        *(("Press", "Press"), ("Enter", "Enter"), ("$10", "ten"), ("Million", "million dollars")),
        *(("1 000 000", "one million"), ("or", "or"), ("1", "one"), ("1/2", "and a half"), ("tsp", "teaspoons")),
        *(("2³", "two to the third"), ("if", "if"), ("x", "X"), ("=", "equals"), (r"\frac{1}{2}", "one half")),
    ]


@pytest.mark.parametrize(
    "text",
    ["It costs $5. ", "It is $5 or so. ", "We ran 5 km. ", "Is it 1 000? ", "So $x = 2$. ", "DON'T GO! ", "I do. "],
)
def test_a_finished_sentence_does_not_wait_for_more_text(text):
    assert SentenceSplitter().feed(text) == read(text) != []


@pytest.mark.parametrize(
    ("text", "kind", "format", "right"),
    [
        ("Ab1-x", "characters", None, "A B one dash X"),
        ("1984", "cardinal", None, "one thousand nine hundred eighty four"),
        ("-12345678901.5", "number", None, "minus twelve billion three hundred forty five million six hundred "
         "seventy eight thousand nine hundred one point five"),
        ("XIV", "ordinal", None, "fourteenth"),
        ("21st", "number", "ordinal", "twenty first"),
        ("1204", "digits", None, "one two zero four"),
        ("3+1/2", "fraction", None, "three and a half"),
        ("03/04/2024", "date", "dmy", "April third twenty twenty four"),
        ("03/04/2024", "date", None, "March fourth twenty twenty four"),
        ("19600910", "date", "yyyymmdd", "September tenth nineteen sixty"),
        ("10-9", "date", "dm", "September tenth"),
        ("2:30pm", "time", "hms12", "two thirty P M"),
        ("1405", "time", "hms24", "fourteen oh five"),
        ("+1 (555) 0100 x12", "telephone", None, "plus one five five five zero one zero zero extension one two"),
        ("$1.01", "currency", None, "one dollar and one cent"),
        ("10 ft", "unit", None, "ten feet"),
        ("9 N Elm St, Troy 12180", "address", None, "nine north Elm street Troy one two one eight zero"),
    ],
)  # fmt: skip
def test_say_as(text, kind, format, right):
    assert say_as(text, kind, format) == right


@pytest.mark.parametrize(
    ("text", "kind", "format", "cause"),
    [
        ("5", "colour", None, "interpret-as must be one of"),
        ("many", "cardinal", None, "cannot read 'many' as cardinal"),
        ("1.5", "ordinal", None, "cannot read '1.5' as ordinal"),
        ("25/12/2024", "date", "mdy", "as date in the format mdy"),
        ("1/2", "date", "xy", "format must be one of"),
        ("25:00", "time", None, "as time"),
        (" ", "characters", None, "as characters"),
    ],
)
def test_say_as_refuses_what_is_not_of_its_kind(text, kind, format, cause):
    with pytest.raises(ValueError, match=cause):
        say_as(text, kind, format)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.example)
def test_a_rule_matches_its_example(rule):
    assert re.search(rule.pattern, rule.example)


def test_the_guide_gives_true_readings():
    rows = re.findall(r"^\| `([^`]+)` \| ([^|]+) \|$", (ROOT / "docs/guides/reading.md").read_text(), re.MULTILINE)
    assert len(rows) > 20
    assert [spoken(read(written)).lower() for written, _ in rows] == [right.lower() for _, right in rows]
