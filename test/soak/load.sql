\set payer random(1, 50)
\set payee random(1, 50)
\set amount random(1, 100)
\if :amount <= 2
SELECT teller.revise();
\else
SELECT teller.transfer(:payer, :payee, :amount);
\endif
