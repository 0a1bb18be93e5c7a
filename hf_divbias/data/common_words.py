"""The commonest words of English, and of the other languages in Latin script that are widely written.

A word that is also common on the other side, in English slang or in code is left out: `die`, `in`, `dat`, `del`, `os`.
Words with accents need no entry, so those here are spelt as people type them without.
"""

_ENGLISH = """
the and that this with you your they their them there what which who when where why how from has been were would could
should can not but about out up it its it's i'm don't can't didn't doesn't isn't my she his him our if or than then just
get got very some any more only does did because into please need want like know these those after before for
"""

_OTHERS = {
    "German": """der das und ist nicht ich ein eine einen einem einer mit auf zu sich auch von sie wir ihr aber noch nur
        wie wird wurde sind habe haben mein meine meinen mich mir bei nach aus oder wenn sehr schon kein keine kann
        bitte danke zum zur vom dass jetzt heute immer mehr doch wieder alles gibt fuer leider nichts warum wann""",
    "Dutch": """het een niet ik zijn voor naar maar ook mijn heb heeft hebben deze dit wel nog geen bij uit aan wordt
        werd zeer goed waar graag jij wij ze zo veel erg moet mij niets waarom slecht""",
    "Danish, Norwegian and Swedish": """og och ikke inte jeg jag det som ett ej hvad hvor hvordan hva hur vad
        mycket meget veldig blev ble eller mitt inget noget ikkje deg meg dette denne fra kunne skal""",
    "French": """le la les des une est pas je du que pour dans ce cette il elle nous vous sur avec mais ne au aux sont
        mon mes votre tres bien merci suis fait tout ont sa ses leur moi trop rien peux pourquoi ou""",
    "Spanish, Catalan and Galician": """de el los las una un por para es en al lo su mi muy pero como esta este esto mas
        tengo quiero puedo gracias cuando donde porque fue todo nada hola estoy tiene bueno buena unha amb els aquest
        molt sobre""",
    "Portuguese": """nao uma um meu minha muito foi voce eu ao dos mais isso esse essa estou tem quero posso bom pelo
        pela seu sua obrigado quando pra""",
    "Italian": """di che gli della delle dei nel nella sono mio mia molto questo questa anche alla sul dal piu perche
        grazie stato vorrei tutto cosa ti si""",
    "Romanian": """cu este pentru nu sunt foarte sau dar acest aceasta fost vreau meu mea mult unui""",
    "Polish": """nie sie jest jak ale tak czy dla bardzo przez mnie jestem tylko tego oraz moje prosze juz jako""",
    "Czech and Slovak": """jsem jsou neni velmi nebo byl bylo jsme proc mam ako alebo kde prosim jeho uz""",
    "Croatian, Serbian and Slovene": """nije sto kako ili biti bilo vrlo zelo tudi kot lahko koji koja samo hvala
        nisam za""",
    "Finnish and Estonian": """ja ei ole oli mutta kuin minun olen kanssa miten kiitos tai voi ovat aga kui oma mis
        kuidas ning olla nyt""",
    "Hungarian": """az egy nem hogy nagyon csak vagy nincs ez vagyok kell mert""",
    "Latvian and Lithuanian": """yra labai kaip buvo kad ir tik bija vai loti esmu""",
    "Albanian": """dhe nuk nje eshte shume nga jam""",
    "Turkish": """bir ve bu ile icin cok ama daha degil yok gibi olarak nasil beni benim bana kadar iyi""",
    "Vietnamese": """khong toi cua duoc nhung nhieu minh""",
    "Indonesian and Malay": """yang yg dan tidak tak ini itu saya aku dengan untuk dari ke ada sudah belum bisa akan
        juga sangat tapi apa kami kita anda karena pada atau bagaimana tolong gak nggak banget aja lagi mau bagus udah
        sama sekali kurang boleh berapa""",
    "Swahili and Tagalog": """kwa katika sana lakini hii kuwa ang mga ng naman yung""",
}

ENGLISH_WORDS = frozenset(_ENGLISH.split())
OTHER_WORDS = frozenset(word for words in _OTHERS.values() for word in words.split())
