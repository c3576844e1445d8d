"""Built-in sample data, written for this project. The proteins are made up, with natural-looking motifs."""

SENTENCES = (
    "The ferry left at 6:40, ten minutes late, with a piano strapped to its foredeck.",
    "Why does bread go stale faster in the fridge than on the counter?",
    "def mean(values): return sum(values) / len(values)  # fails on an empty list",
    "Marta counted 1,207 starlings on the wire, lost her place, and began again.",
    "A glacier is a river that has agreed to take its time.",
    "Tighten the four bolts to 35 newton-metres, working across the flange rather than around it.",
    '"You kept the receipt?" he asked. "I kept the box," she said.',
    "Le train de nuit arrive à Genève juste avant l'aube.",
    "If x + 3y = 17 and x - y = 1, then y = 4 and x = 5.",
    "The committee met twice, agreed on the colour of the cover, and adjourned until spring.",
    "Salt the aubergines, leave them for half an hour, and press out the water with a plate.",
    "SELECT city, COUNT(*) FROM orders WHERE total > 100 GROUP BY city;",
    "Nobody had told the lighthouse keeper that the shipping lane had moved.",
    "Bees vote on a new home by dancing, and the longest dance usually wins.",
    "Rain is expected after noon in the west, turning to sleet above 800 metres.",
    "The tenant shall return both keys no later than the final day of the lease.",
    "Under the third coat of paint they found a map, and under the map, more paint.",
    "Press and hold the grey button until the light blinks twice.",
    "An old dog, a new gate, and a long afternoon of negotiation.",
)

PROTEINS = (
    "MSKEILVIGAGPAGLSAALELARRGHKVTVLEKDDRIGGRLYTVEHNGFKFDLGAQWFHGTEGNPLYELAKELG",
    "MAELKKQVEELEAENAKLRSEIERLKKENEELRQRLAQLEGSSPTQDWNH",
    "MKKTLLALAVSALLATSAQAADYTIRFGHVNPEDSPWGKGAEKFAELVKEKSGGKIEVQIYPNSQLGD",
    "MTDRPYKCEECGKAFSQSSNLIRHQRTHTGEKPFQCDVCNKRFTRKDHLKTHMKIHSGV",
    "MNIFWLSILAVVGLFIGFLLSYTVPKMLGWGAIIGLALTIYFFATMNRSQEPRHC",
    "MPRYKLIVLGDGGVGKSTLTIQFCQNHFVTDYDPTIENSYRKQIEIDGRPAMLDIWDTAGQEEF",
    "MQVHLTEEQIKEFREAFDLFDKDNDGYITKEELGQVMRSLGMNPTDAEIQNMIDEVDKNGDGKIDFDEF",
    "MGSSDPQPPAPRGGYGQGSNWGQPQSGYSQQPSYGGQQQSYGQQHSAPTCRVE",
    "MRVLIVDDEPMIRKGLRMLLEKNGYEVFEAGDGEEALEKVREHHPDLVLMDINMPRMNGLEATRRI",
    "MACTYCWRNGHLAKDCPEPKKEVCFNCGETGHISRDCTNPRVSF",
    "MVEITKDNFDEVVLKSDKPVLIDFWAEWCGPCRMLAPIVEEIAKEYEGKLKVYKLNTDENPDIATQYGI",
)
