from splitcore._cli.main import main

raise SystemExit(main())
