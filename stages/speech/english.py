"""Tables for English text normalisation: abbreviations, units, symbols, and words at which a sentence may be split."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _table(text: str) -> dict[str, str]:
    return dict(entry.strip().split(" ", 1) for entry in text.split(","))


MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
MONTH_NAMES = {name: month for month in MONTHS for name in (month, month[:3])} | {"Sept": "September"}

# A full stop after one of these never ends a sentence.
PREFIX_ABBREVIATIONS = _table(
    """Mr mister, Mrs missus, Ms miz, Dr doctor, Prof professor, Mt mount, Capt captain, Lt lieutenant, Sgt sergeant,
    vs versus, e.g for example, E.g for example, i.e that is, I.e that is, cf compare, approx approximately,
    Approx approximately"""
)
# The same holds for these, which count as abbreviations only when a full stop follows.
TITLES = _table("Gen general, Col colonel, Gov governor, Sen senator, Rep representative, Rev reverend, Hon honorable")
# These are abbreviations only before a number.
NUMBER_PREFIXES = _table("No number, Fig figure, fig figure, Vol volume, vol volume, p page, pp pages, ext extension")
# A full stop after one of these may also end the sentence.
SUFFIX_ABBREVIATIONS = _table(
    """etc et cetera, Inc incorporated, Ltd limited, Corp corporation, Co company, Jr junior, Sr senior, St saint,
    Ave avenue, Blvd boulevard, Rd road, Apt apartment, Dept department, dept department, Ph.D P H D, PhD P H D,
    a.m A M, p.m P M, al al, Tue Tuesday, Tues Tuesday, Thu Thursday, Thurs Thursday, Fri Friday"""
) | {short: month for short, month in MONTH_NAMES.items() if short != month}
SHORTHAND = _table("w/ with, w/o without, and/or and or, 24/7 twenty four seven, N/A not applicable, OK okay, ok okay")
SHORTHAND |= _table("C# C sharp, F# F sharp, 911 nine one one, 9/11 nine eleven, 100s hundreds, 1000s thousands")
STREET_SUFFIXES = {"St": "street", "Dr": "drive"}

# Units that follow a number. The plural adds an s to the first word, unless it is given as singular/plural.
UNITS = _table(
    """km kilometer, m meter, cm centimeter, mm millimeter, nm nanometer, mi mile, ft foot/feet, yd yard, kg kilogram,
    g gram, mg milligram, lb pound, lbs pound, oz ounce, L liter, ml milliliter, mL milliliter, tsp teaspoon,
    tbsp tablespoon, h hour, hr hour, hrs hour, min minute, mins minute, s second, sec second, ms millisecond,
    mph mile per hour, km/h kilometer per hour, kph kilometer per hour, m/s meter per second, fps frame per second,
    rpm revolution per minute, kB kilobyte, KB kilobyte, MB megabyte, GB gigabyte, TB terabyte, MiB mebibyte,
    GiB gibibyte, Mbps megabit per second, Gbps gigabit per second, Hz hertz/hertz, kHz kilohertz/kilohertz,
    MHz megahertz/megahertz, GHz gigahertz/gigahertz, W watt, kW kilowatt, MW megawatt, V volt, dB decibel,
    kWh kilowatt hour/kilowatt hours, kcal kilocalorie, px pixel, °C degree Celsius, °F degree Fahrenheit, ° degree,
    % percent/percent, ¢ cent, USD dollar, EUR euro, GBP pound, $ dollar, € euro, £ pound, ¥ yen/yen, ₹ rupee,
    μm micrometer, μg microgram, μs microsecond, m2 square meter/square meters,
    km2 square kilometer/square kilometers"""
)
COINS = {"$": "cent", "€": "cent", "£": "penny/pence"}
MAGNITUDES = _table("k thousand, K thousand, m million, M million, B billion, bn billion, T trillion")

SYMBOLS = _table(
    """& and, + plus, = equals, == equals, < less than, > greater than, <= less than or equal to, ≠ is not equal to,
    >= greater than or equal to, ≤ less than or equal to, ≥ greater than or equal to, != is not equal to, @ at,
    % percent, × times, ÷ divided by, ± plus or minus, ≈ approximately, − minus, ° degrees, § section, π pi,
    ∞ infinity, √ the square root of, $ dollars, € euros, £ pounds, ¥ yen, ₹ rupees, α alpha, β beta, γ gamma, δ delta,
    Δ delta, ε epsilon, θ theta, λ lambda, μ mu, σ sigma, Σ sigma, ω omega, Ω omega"""
)
OPERATORS = _table("* times, x times, - minus, – to, / divided by, ^ to the power of")  # only between numbers
URL_SYMBOLS = _table(". dot, / slash, @ at, - dash, _ underscore, : colon, + plus, = equals, & and, # hash")

# An all-caps word of up to three letters is spelled out, unless it is in SHORT_WORDS.
# A longer one is read as a word, unless it is in INITIALISMS.
SHORT_WORDS = _words(
    """ALL AND ANY ARE BAD BE BIG BUT BY CAN DAY DID DO END FOR GET GO GOT HAD HAS HE HER HEY HI HIM HIS HOT HOW IF IN
    IS LET ME MY NEW NO NOT NOW OF OFF OH OLD ON ONE OR OUR OUT RED RUN SAY SEE SHE SO THE TO TOO TOP TRY TWO UP USE
    WAS WAY WE WHY WOW YES YOU GIF PIN RAM ROM SIM ZIP"""
)
INITIALISMS = _words("ADHD ASAP ESPN IEEE MPEG NCAA NYPD NYSE UCLA USDA USSR UUID YMCA")
ROMAN_NUMERAL_CUES = _words("act appendix article book chapter class level part phase section stage type volume war")

SENTENCE_STARTERS = _words(
    """A After All Also An And Are As At But Can Do Each Finally For He Her Here His How However I If In Is It It's Its
    Let Most My Next No Now On Our Please She So Some That The Their Then There These They This Those To We What When
    Where Which While Who Why Yes You Your"""
)
CLAUSE_STARTERS = _words(
    "although and because before after but if or since so that though unless until when where whether which while who"
)
PHRASE_STARTERS = _words("about across as at between by during for from in into on over through to under with without")
