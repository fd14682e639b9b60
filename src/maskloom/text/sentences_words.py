"""The words that tell whether a period ends a sentence. Each is cut to the 7 bytes of UTF-8 that are looked up."""

TITLES = """
    Mr Mrs Ms Mx Messrs Mme Mlle Dr Drs Dra Prof Rev Revd Hon Rt Fr Br Msgr Sra Srta Sta Ste Hr Dott Ing Mgr Smt
    Gen Col Lt Lieut Maj Capt Cpt Cmdr Cdr Adm Sgt Cpl Pvt Brig Gov Sen Rep Pres Supt Insp Asst Mt Ft
    vs cf viz eg ie bzw vgl sog inkl ул им св тов др
"""
"""Always lead into what follows."""

ABBREVIATIONS = """
    St Jr Sr Inc Ltd Co Corp Cos Bros Pty Pvt Dept Univ Assn Assoc Inst Ave Blvd Rd Hwy Sq Esq Ph Phil Sc Ed Eds
    Calif Fla Wm Chas Thos Geo Th Ch Yu Sh Int Natl Intl Acad Soc Sci Proc Mus Lit Eng Tech Div Govt Mfg Cie Rs
    etc al ed eds est approx ca lit trans incl esp feat var subsp ssp spp sp syn pron abbr orig resp dept govt pl
    usw evtl ggf geb bzgl env гг см тыс млн руб
"""
"""End a sentence only where one of the openers follows."""

BEFORE_NUMBERS = """
    No Nos no nos Nr nr Vol Vols vol vols pp Op op Fig Figs fig figs Eq Eqs eq Art art Sec sec Sect Chap chap ch Pt pt
    Ep Ex Ref Tab Abb Abs Bd Ca Est Reg Cap Stat Supp App Cir para fol fl ver Ver Tel Ext pop max min
    Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec стр рис
"""
"""Abbreviations where a digit follows."""

OPENERS = """
    The This That These Those There Then They Their He His She Her It Its We Our You In On At As An After Before
    During However But And When While Since For From With By If Some Many Most Both Althoug Despite Later Today Other
    What Each All Also Thus Because Der Das Sie Er Es Il Elle Les Он Она Это
"""
"""Capitalised, these start a sentence and hardly ever continue a name."""

AFTER_ORDINALS = """
    Januar Jänner Februar März April Mai Juni Juli August Oktober Septemb Novembe Dezembe Jahrhun
"""
"""German writes "3. Mai"."""
