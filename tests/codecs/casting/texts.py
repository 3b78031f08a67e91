"""Random texts that are numbers, dates and times, or nearly so."""

STRAYS = "0123456789 .,:-+/'()eTZx_\0\n\xa0\xb2\u0663\u2212\uff11"


def random_number_text(random):
    pick = random.choice
    whole = pick(
        ["0", "7", "128", "007", "1,234", "1.234", "1 234", "1719835200", "9" * 19, "9" * 40, "", "nan", "inf"]
    )
    fraction = pick(["", "", ".", ".0", ".5", ",5", ".125", "." + "1" * 40])
    power = pick(["", "", "", "e2", "E-2", "e38", "e400", "e-9999"])
    return _mangled(random, pick(["{}", "{}", "-{}", "+{}", "({})", "{}-"]).format(whole + fraction + power))


def random_moment_text(random):
    pick = random.choice
    year = pick(["0000", "0001", "1677", "1969", "2024", "2024", "2262", "9999"])
    month = pick(["01", "02", "03", "10", "12", "13"])
    day = pick(["01", "2", "12", "27", "29", "31"])
    date = pick([f"{year}-{month}-{day}"] * 3 + [f"{day}/{month}/{year}", f"{day}.{month}.{year}", f"{day} Dec {year}"])
    seconds = pick(["", ":00", ":59", ":60", ":00.5", ":59.999999", ":00.123456789", ":00." + "0" * 30])
    clock = pick(["00:00", "02:30", "12:05", "23:59", "24:00"]) + seconds + pick(["", "", "", " PM"])
    zone = pick(["", "", "", "Z", " UTC", "+01", "-23:59", "+2400"])
    return _mangled(random, pick([date, clock, f"{date}T{clock}{zone}", f"{date} {clock}{zone}"]))


def _mangled(random, text):
    if random.random() < 0.7:
        return text
    at = random.randrange(len(text) + 1)
    return text[:at] + random.choice(STRAYS) * random.choice([0, 1, 1, 5000]) + text[at + random.randrange(2) :]
