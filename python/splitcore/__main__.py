from splitcore._tools.main import main

raise SystemExit(main())
